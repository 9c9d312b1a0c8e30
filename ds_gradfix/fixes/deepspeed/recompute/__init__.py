"""Patches for DeepSpeed's own activation checkpointing."""
