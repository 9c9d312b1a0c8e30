"""The gradient norm."""
