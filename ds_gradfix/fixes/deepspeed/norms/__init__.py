"""Patches for the norm of the gradients: clipping, and steps that are not finite."""
