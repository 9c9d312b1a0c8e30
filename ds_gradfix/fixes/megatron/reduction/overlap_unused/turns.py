"""Choose which of several unrelated DDP models on the same ranks may launch reductions during backward.

Collectives are matched by their order, and which model gets a gradient first can differ between ranks. Only the
script's own calls are the same everywhere. So the turn goes to the model that followed the same calls last time.
"""

from __future__ import annotations

import weakref
from typing import Any, Hashable, Sequence

from .....peers.agreement import Agreement
from . import PATCH
from .queue import Queue

_LONGEST_RUN = 64


def _serial(queue: Queue) -> int:
    return queue.chunks[0].serial


class Turns:
    """Knows models by number: ranks free a dead one at different times, which must not change a decision."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._turn = -1
        # A model is entered here at its first reduction.
        self._queues: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()
        self._reduced: set[int] = set()
        self._cleared: set[int] = set()  # the models that were cleared, and not reduced since
        self._last, self._run = -1, 0  # the model that was reduced last, and how often in a row
        self._situations: list[Hashable] = []  # the script's calls since the last reduction
        self._reduced_after: dict[Hashable, int] = {}  # the model that was reduced next, last time

    def is_turn_of(self, queue: Queue) -> bool:
        return self._turn == _serial(queue)

    def cleared(self, queue: Queue) -> None:
        serial = _serial(queue)
        if serial not in self._cleared:  # one rank alone may clear again, to retry a batch
            self._predict("cleared", serial)
            self._cleared.add(serial)

    def launch_rest(self, queue: Queue, *args: Any, **kwargs: Any) -> None:
        """The script asks for this model's reductions, whether or not it has the turn."""
        if queue.sent:
            return
        serial = _serial(queue)
        if self._turn != serial:
            self.catch_up()
        self._turn = serial
        queue.launch_rest(*args, **kwargs)
        if all(chunk.sent for chunk in queue.chunks):
            self._queues[serial] = queue.chunks[-1]
            self._pass_on(serial)

    def _may_have_launched(self) -> bool:
        return self._turn in self._cleared and self._turn in self._reduced

    def catch_up(self) -> None:
        """Before anything else is sent: if any rank has begun the reductions whose turn it is, all must launch them."""
        if not self._may_have_launched():
            return
        holder = self._queues.get(self._turn)
        launched = holder is not None and holder.has_launched()
        agreement = Agreement(f"{PATCH.id} (turns)", str(launched), self._ranks)
        if (launched or agreement.wait("reach the reduction of its gradients").anyone_said("True")) and holder:
            holder.launch_rest()
            self._cleared.discard(self._turn)

    def _pass_on(self, serial: int) -> None:
        self._reduced.add(serial)
        self._cleared.discard(serial)
        self._reduced_after.update(dict.fromkeys(self._situations, serial))
        self._situations.clear()
        self._last, self._run = serial, min(self._run + 1, _LONGEST_RUN) if serial == self._last else 1
        self._predict("reduced", serial)

    def _predict(self, call: str, serial: int) -> None:
        # The run matters where one model takes several steps for each of another's, as a GAN's critic does.
        situations = [(call, serial, self._last, self._run), (call, serial)]
        self._situations += situations
        if not self._may_have_launched():
            self._turn = next((self._reduced_after[s] for s in situations if s in self._reduced_after), serial)
