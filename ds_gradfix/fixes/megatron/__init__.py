"""Patches for Megatron-Core."""
