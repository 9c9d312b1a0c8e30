"""fp16 and bf16: the loss scale, and the optimizer wrappers."""
