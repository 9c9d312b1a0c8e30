"""Tell a ZeRO-3 rank that leaves the recorded order of modules whether its peers are slow, or have gone another way.

A peer that kept to the order is blocked in a collective and can say nothing, so its watchdog answers for it.
"""

from __future__ import annotations

from typing import Any, Sequence

from .....peers.agreement import Agreement
from .....peers.job import job_store
from .....peers.watchdog import Watchdog


class Departures:
    """Every one of `ranks` must create its instance, and then pass a barrier, before any of them calls `depart`."""

    def __init__(self, patch_id: str, ranks: Sequence[int]) -> None:
        self.collectives = 0  # that this rank has started
        self.confirmed = 0  # of those, how many all ranks are known to have started
        self._patch_id, self._ranks, self._joined = patch_id, ranks, 0
        self._key = f"ds_gradfix/{patch_id}/{hash(tuple(ranks))}/latest departure"
        job_store().set(self._key, "0 0")
        Watchdog(self)

    def depart(self, statement: str, group: Any) -> bool:
        """Whether every rank leaves the order with this same statement."""
        self._joined += 1
        agreement = Agreement(self._patch_id, statement, self._ranks)
        job_store().set(self._key, f"{self._joined} {self.collectives}")
        return agreement.wait(f"run {statement}", group).is_unanimous()

    def progress(self) -> int:
        return self.collectives

    def look(self, is_stalled: bool, is_due: bool) -> None:
        """Answer for this rank, if it has gone past the place where another has left the order."""
        if not is_due or self.collectives <= self.confirmed:
            return
        number, collectives = map(int, job_store().get(self._key).split())
        if number > self._joined and collectives < self.collectives:
            self._joined = number
            Agreement(self._patch_id, "the recorded order", self._ranks)
