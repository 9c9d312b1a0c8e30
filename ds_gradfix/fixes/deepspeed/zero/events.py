"""What one of ZeRO's patches tells another."""

from __future__ import annotations

from typing import AbstractSet

from ....registry import event
from ....views.zero import Zero
from .seams import END_OF_PASS


@event(END_OF_PASS)
def repeats_found(optimizer: Zero, numbers: AbstractSet[int], /) -> None:
    """From now on these parameters' gradients come at the end of each pass. Told on all ranks alike, between passes."""
