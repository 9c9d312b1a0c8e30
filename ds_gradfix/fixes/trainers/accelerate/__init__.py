"""Patches for accelerate, and so for the trainers that are built on it."""
