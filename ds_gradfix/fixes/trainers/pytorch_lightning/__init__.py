"""Patches for Lightning, imported as `pytorch_lightning`."""
