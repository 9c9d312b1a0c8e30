"""Patches for the tensor_parallel package."""
