"""Decide when each of DDP's bucket groups is reduced, in an order that does not depend on the data."""

from __future__ import annotations

import collections
import statistics
from typing import Any

from ...errors import GradfixError


class Slot:
    """The progress of one bucket group through a step."""

    def __init__(self, names: dict[Any, str], queue: Queue) -> None:
        self.names, self.queue = names, queue
        self.expected: dict[Any, int] = {}  # how many gradients complete a parameter; unknown in the first step
        self.reset()

    def reset(self) -> None:
        self.arrived: collections.Counter[Any] = collections.Counter()
        self.incomplete = len(self.names)
        self.launched = False
        self.missed: Any = None

    def count(self, parameter: Any) -> None:
        self.arrived[parameter] += 1
        if self.arrived[parameter] == self.expected.get(parameter):
            self.incomplete -= 1

    def too_late(self, parameter: Any) -> GradfixError:
        return GradfixError(
            f"overlap_grad_reduce: {self.names[parameter]} got a gradient after the reduction of its bucket began. "
            "Call zero_grad_buffer() before each step and run all micro-batches but the last under no_sync() "
            "(config.no_sync_func). If a parameter gets a varying number of gradients within one backward pass, "
            "turn overlap_grad_reduce off."
        )


class Queue:
    """The bucket groups of one DDP model, in the order in which backward usually completes them."""

    def __init__(self, model: Any) -> None:
        names = {parameter: name for name, parameter in model.module.named_parameters()}
        position = {parameter: index for index, parameter in enumerate(names)}
        groups = model.bucket_groups + model.expert_parallel_bucket_groups
        groups = sorted(groups, key=lambda group: -min(position.get(parameter, 0) for parameter in group.params))
        self.slots = {group: Slot({p: names.get(p, "a parameter") for p in group.params}, self) for group in groups}
        self.chunks = [self]  # the queues of all chunks of an interleaved model, last chunk first
        self.in_step = False
        self.overlaps = True
        self.reset()

    def reset(self) -> None:
        self._waiting = collections.deque(self.slots)
        for slot in self.slots.values():
            slot.reset()

    def launch_complete(self, *args: Any, **kwargs: Any) -> None:
        """Launch up to the first group that still waits for a gradient."""
        for queue in self.chunks:
            while queue._waiting:
                slot = queue.slots[queue._waiting[0]]
                if slot.incomplete and not slot.launched:
                    return
                queue._waiting.popleft().start_grad_sync(*args, **kwargs)

    def launch_rest(self, *args: Any, **kwargs: Any) -> None:
        """Launch all of this model's groups, after those of the chunks that are ahead of it."""
        for queue in self.chunks[: self.chunks.index(self) + 1]:
            while queue._waiting:
                queue._waiting.popleft().start_grad_sync(*args, **kwargs)

    def learn(self) -> None:
        """Expect as many gradients as any step has brought, and no fewer than most parameters get."""
        counts = [count for slot in self.slots.values() for count in slot.arrived.values()]
        usual = statistics.median_high(counts) if counts else 0
        for slot in self.slots.values():
            for parameter in slot.names if usual else ():
                slot.expected[parameter] = max(usual, slot.arrived[parameter], slot.expected.get(parameter, 0))
