"""Patches for the experts of `deepspeed.moe`."""
