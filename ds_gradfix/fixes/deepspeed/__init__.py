"""Patches for DeepSpeed."""

from .engine.lifetime import LIFETIME

COMMON = (LIFETIME,)
