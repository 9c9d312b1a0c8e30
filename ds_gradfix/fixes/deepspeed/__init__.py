"""Patches for DeepSpeed."""

from . import passes
from .engine.lifetime import LIFETIME

COMMON = (LIFETIME, passes.SHARED)
