"""Patches for neuronx-distributed."""
