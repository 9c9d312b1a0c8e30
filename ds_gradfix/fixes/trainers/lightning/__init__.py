"""Patches for Lightning, imported as `lightning.pytorch`."""
