"""Tell a ZeRO-3 rank that leaves the recorded order of modules whether its peers are slow, or have gone another way.

A peer that kept to the order is blocked in a collective and can say nothing, so a thread of its own answers for it.
"""

from __future__ import annotations

import atexit
import threading
import weakref
from typing import Any, Sequence

from .....peers.agreement import Agreement
from .....peers.job import job_store

_SECONDS_A_LOOK, _MOST_LOOKS_SKIPPED = 0.5, 16


class Departures:
    """All `ranks` must create theirs, and then meet, before one of them departs."""

    def __init__(self, patch_id: str, ranks: Sequence[int]) -> None:
        self.collectives = 0  # that this rank has started
        self.confirmed = 0  # of those, how many all ranks are known to have started
        self._patch_id, self._ranks, self._joined = patch_id, ranks, 0
        self._key = f"ds_gradfix/{patch_id}/{hash(tuple(ranks))}/latest departure"
        job_store().set(self._key, "0 0")
        stop = threading.Event()
        thread = threading.Thread(target=_answer_while_stalled, args=(weakref.ref(self), stop), daemon=True)
        thread.name = "ds_gradfix lockstep"
        thread.start()
        atexit.register(_end, thread, stop)

    def depart(self, statement: str, group: Any) -> bool:
        """Whether every rank leaves the order with this same statement."""
        self._joined += 1
        agreement = Agreement(self._patch_id, statement, self._ranks)
        job_store().set(self._key, f"{self._joined} {self.collectives}")
        return agreement.wait(f"run {statement}", group).is_unanimous()

    def answer_if_passed(self) -> None:
        number, collectives = map(int, job_store().get(self._key).split())
        if number > self._joined and collectives < self.collectives:
            self._joined = number
            Agreement(self._patch_id, "the recorded order", self._ranks)


def _answer_while_stalled(reference: weakref.ref[Departures], stop: threading.Event) -> None:
    """Asks the store nothing while the rank makes progress, and less and less often during a long pause."""
    last, stalled_looks = 0, 0
    while not stop.wait(_SECONDS_A_LOOK) and (departures := reference()) is not None:
        now = departures.collectives
        last, stalled_looks = now, stalled_looks + 1 if now == last else 0
        is_due = stalled_looks and (stalled_looks < _MOST_LOOKS_SKIPPED or not stalled_looks % _MOST_LOOKS_SKIPPED)
        if is_due and now > departures.confirmed:
            try:
                departures.answer_if_passed()
            except (RuntimeError, ValueError):  # the job is ending, and its store is gone
                return
        del departures


def _end(thread: threading.Thread, stop: threading.Event) -> None:
    """Python aborts if it shuts down while a thread is inside torch's C++ code."""
    stop.set()
    thread.join(_SECONDS_A_LOOK)
