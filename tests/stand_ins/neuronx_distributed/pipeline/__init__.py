"""Part of the stand-in."""

from .model import NxDPPModel

__all__ = ["NxDPPModel"]
