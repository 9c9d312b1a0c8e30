"""The engine's backward pass and its division by the accumulation steps."""
