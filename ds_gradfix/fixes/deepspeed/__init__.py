"""Patches for DeepSpeed."""
