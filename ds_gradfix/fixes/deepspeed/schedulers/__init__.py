"""Patches for the schedulers of learning rates."""
