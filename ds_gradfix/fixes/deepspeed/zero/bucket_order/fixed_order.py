"""Find out whether the other ranks have left a fixed order of gradients too, and in the same way.

A pass that keeps to the order costs nothing. A rank whose pass does not counts its sequence in the job's store. After
the step, when the ranks have met, it sees whether all of them counted the same one. Then all see that, or none.
"""

from __future__ import annotations

import secrets
from typing import Sequence

from deepspeed.accelerator import get_accelerator

from .....peers.job import job_store
from .....views.zero import Zero, replicas_of
from .._collectives import least_over_ranks
from . import PATCH

_MOST_COMPARISONS = 100  # ranks that keep differing must not load the store for ever


class FixedOrder:
    """All ranks create it together."""

    def __init__(self, optimizer: Zero) -> None:
        (self._name,) = least_over_ranks([secrets.randbits(62)], optimizer.dp_process_group)
        self._replicas = replicas_of(optimizer)
        self._passes = self._comparisons = 0
        self._counted: list[str] = []

    def note_pass(self, sequence: Sequence[int] | None) -> None:
        """`sequence` is None for a pass that has kept to the order."""
        self._passes += 1
        if sequence is None:
            return
        if self._comparisons == _MOST_COMPARISONS:
            PATCH.acted()
            return
        self._comparisons += 1
        self._counted.append(f"ds_gradfix/{PATCH.id}/{self._name}/{self._passes}/{hash(tuple(sequence))}")
        job_store().add(self._counted[-1], 1)

    def have_all_left(self) -> bool:
        """Whether all ranks have left the order in the same way, in some pass since the last step."""
        if not self._counted:
            return False
        get_accelerator().synchronize()
        are_alike = [job_store().add(key, 0) == self._replicas for key in self._counted]
        self._counted.clear()
        if not all(are_alike):
            PATCH.changed_results(on_every_rank=False)
        return any(are_alike)
