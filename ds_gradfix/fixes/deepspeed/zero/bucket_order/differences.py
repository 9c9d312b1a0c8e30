"""Find out, for the log, whether the ranks' gradients really came in different sequences.

A pass that is like the first costs nothing. A rank whose pass is not counts its sequence in the job's store, and after
the step, when the ranks have met, sees whether all of them counted the same one.
"""

from __future__ import annotations

import secrets

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from .....views.zero import Zero, replicas_of
from .._collectives import least_over_ranks, same_on_all_ranks
from . import PATCH

_MOST_COMPARISONS = 100  # ranks that always vary alike must not load the store for ever


class Differences:
    def __init__(self, optimizer: Zero) -> None:
        self._first: tuple[int, ...] | None = None
        self._passes = self._name = self._comparisons = 0
        self._counted: list[str] = []
        self._found = False

    def note_pass(self, optimizer: Zero, sequence: tuple[int, ...]) -> None:
        """All ranks must call it at the same point of their first pass."""
        self._passes += 1
        if self._first is None:
            self._first, group = sequence, optimizer.dp_process_group
            (self._name,) = least_over_ranks([secrets.randbits(62)], group)
            if not same_on_all_ranks([hash(sequence) >> 1], group)[0]:
                self._report()
        elif sequence != self._first and replicas_of(optimizer) > 1:
            if self._found:
                self._report()
            elif self._comparisons < _MOST_COMPARISONS:
                self._comparisons += 1
                self._counted.append(f"ds_gradfix/{PATCH.id}/{self._name}/{self._passes}/{hash(sequence)}")
                dist.distributed_c10d._get_default_store().add(self._counted[-1], 1)

    def compare(self, optimizer: Zero) -> None:
        if self._counted:
            get_accelerator().synchronize()
        while self._counted:
            if dist.distributed_c10d._get_default_store().add(self._counted.pop(), 0) < replicas_of(optimizer):
                self._report()

    def _report(self) -> None:
        self._found = True
        PATCH.changed_results(on_every_rank=False)
