"""Patches for torch.distributed."""
