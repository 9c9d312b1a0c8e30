"""Patches for the Trainer of transformers, and so for those that derive from it."""
