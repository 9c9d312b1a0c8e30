"""What lies before autograd's gradients: how the loss weighs its tokens, and what the model is given."""
