"""Whole DeepSpeed jobs, drawn at random and run on stock and patched beside single-process PyTorch."""
