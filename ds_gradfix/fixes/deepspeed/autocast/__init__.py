"""Patches for the `torch_autocast` section of the config."""
