"""The reduction of gradients and the gathering of weights among ranks."""
