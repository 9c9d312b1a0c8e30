"""Patches for Megatron-Core."""

from .peers import PEERS

COMMON = (PEERS,)
