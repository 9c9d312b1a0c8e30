"""Run fixture models on real ranks, stock and patched, against single-process PyTorch."""
