"""Patches for the trainers that drive DeepSpeed. Each trainer is a framework of its own."""
