"""Decide when each of DDP's bucket groups is reduced, in an order that does not depend on a rank's data."""

from __future__ import annotations

import collections
import itertools
import statistics
from typing import Any, Callable

import torch
from torch.nn import Parameter

from .....errors import GradfixError
from .....views.megatron import BucketGroup, DataParallel, bucket_groups_by_kind
from . import PATCH
from .lanes import Lane

_IS_REDUCED = "grad_reduce_finished"
_serials = itertools.count()


class Slot:
    """The progress of one bucket group through a step."""

    def __init__(self, names: dict[Parameter, str], queue: Queue) -> None:
        self.names, self.queue = names, queue
        self.expected: dict[Parameter, int] = {}  # how many gradients complete a parameter, once it has had one
        self.position: int | None = None  # how many gradients the model had got when the group was last completed
        self.carried = 0  # gradients of earlier steps, with no zero_grad_buffer since
        self.first_round = (0, 0)  # `carried`, and the last step's gradients, when zero_grad_buffer first found any
        self.reset()

    def reset(self) -> None:
        self.arrived: collections.Counter[Parameter] = collections.Counter()
        self.incomplete = len(self.names)
        self.last_arrival = 0
        self.launched = False
        self.missed: Parameter | None = None

    def count(self, parameter: Parameter) -> None:
        self.queue.arrivals += 1
        self.last_arrival = self.queue.arrivals
        self.arrived[parameter] += 1
        if self.arrived[parameter] == self.expected.get(parameter):
            self.incomplete -= 1

    def may_hold_old_sums(self, group: BucketGroup, skipped_clearing: bool) -> bool:
        """Whether stock would stop here over a missing zero_grad_buffer, in this step or among the first ones."""
        if not (skipped_clearing or all(self.first_round)):
            return False
        if not any(self.first_round):
            return not getattr(group, "is_first_batch", False)
        return not self.arrived or self.carried + sum(self.arrived.values()) != sum(self.first_round)

    def too_late(self, parameter: Parameter) -> GradfixError:
        return GradfixError(
            f"overlap_grad_reduce: {self.names[parameter]} got a gradient after the reduction of its bucket began. "
            "Call zero_grad_buffer() before each step and run all micro-batches but the last under no_sync() "
            "(config.no_sync_func). If a parameter gets a varying number of gradients within one backward pass, "
            "turn overlap_grad_reduce off."
        )


class Queue:
    """The bucket groups of one DDP model, in the order in which backward completed them in its first step."""

    def __init__(self, model: DataParallel) -> None:
        names = {parameter: name for name, parameter in model.module.named_parameters()}
        self.lanes = [Lane(groups) for groups in bucket_groups_by_kind(model)]
        self.slots = {
            group: Slot({p: names.get(p, "a parameter") for p in group.params}, self)
            for lane in self.lanes
            for group in lane.bucket_groups
        }
        self.serial = next(_serials)  # names the model without keeping it alive
        self.chunks = [self]  # the queues of all chunks of an interleaved model, last chunk first
        self._order = list(self.slots)
        self._held_sums: torch.Tensor | None = None  # whether the buffers were nonzero before forward, if looked at
        self._begin(skipped_clearing=False)

    def _begin(self, skipped_clearing: bool) -> None:
        self._skipped_clearing = skipped_clearing
        self.arrivals = 0
        self.sent = self.is_finished = False
        self._waiting = collections.deque(self._order)
        for slot in self.slots.values():
            slot.reset()

    def clear(self) -> None:
        """Begin a step at `zero_grad_buffer`."""
        for slot in self.slots.values():
            if not any(slot.first_round):
                slot.first_round = slot.carried, sum(slot.arrived.values())
            slot.carried = 0
        self._held_sums = None
        self._begin(skipped_clearing=False)

    def resume(self) -> None:
        """Begin a step without `zero_grad_buffer`, if the last one is over. As on stock, it has no overlap."""
        for queue in self.chunks if self.is_finished else ():
            if queue.is_finished:
                for group, slot in queue.slots.items():
                    slot.carried += sum(slot.arrived.values())
                    if vars(group).get(_IS_REDUCED):  # newer releases would never reduce the group again
                        vars(group)[_IS_REDUCED] = False
                        PATCH.changed_results("a step that began without zero_grad_buffer() was not reduced")
                queue._begin(skipped_clearing=True)

    def look_for_old_sums(self) -> None:
        """Before a forward pass with no `zero_grad_buffer` since the last step: note if the buffers are nonzero."""
        if self.is_finished and self.slots:
            self._held_sums = torch.stack(
                [each.grad_data.any() for group in self.slots for each in group.buckets]
            ).any()

    def refuse_uncleared(self) -> None:
        """A second reduction can multiply the last step's sums, so the script must have been seen to zero them."""
        held_sums, self._held_sums = self._held_sums, None
        if held_sums is not None and not held_sums:
            return
        slots = () if self.sent else self.slots.items()
        if any(slot.may_hold_old_sums(group, self._skipped_clearing) for group, slot in slots):
            raise GradfixError(
                "overlap_grad_reduce: a step began without zero_grad_buffer(). Call it before every step."
            )

    def has_launched(self) -> bool:
        return any(slot.launched for queue in self.chunks for slot in queue.slots.values())

    def has_skipped_a_parameter(self) -> bool:
        """False for a step that ran wholly under `no_sync`, in which no gradient is counted."""
        return bool(self.arrivals) and any(len(slot.arrived) < len(slot.names) for slot in self.slots.values())

    def has_left_its_peers_order(self) -> bool:
        return any(
            lane.is_overruled([self.slots[group].last_arrival or None for group in lane.bucket_groups])
            for lane in self.lanes
        )

    def launch_complete(self, *args: Any, **kwargs: Any) -> None:
        """Launch up to the first group that still waits for a gradient."""
        for queue in self.chunks:
            if queue._skipped_clearing or queue.is_finished:
                return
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
            queue.sent = True

    def finish(self, before_collective: Callable[[], None]) -> None:
        """Learn from the step. Every rank must call this at the same point, since they may agree on a new order."""
        self.is_finished = True
        self._learn_counts()
        if all(queue.is_finished for queue in self.chunks):
            for queue in self.chunks:
                queue._learn_order(before_collective)

    def _learn_order(self, before_collective: Callable[[], None]) -> None:
        if due := [lane for lane in self.lanes if lane.end_step()]:
            before_collective()
            for lane in due:
                lane.agree([self.slots[group].position for group in lane.bucket_groups])
            # All ranks of a reduction give it the same place, so no two wait for each other, even across lanes.
            places = {group: place for lane in self.lanes for group, place in zip(lane.bucket_groups, lane.places)}
            self._order = sorted(self.slots, key=places.__getitem__)

    def _learn_counts(self) -> None:
        """Expect as many gradients as any step has brought, and no fewer than most parameters get."""
        counts = [count for slot in self.slots.values() for count in slot.arrived.values()]
        usual = statistics.median_high(counts) if counts else 0
        for slot in self.slots.values():
            for parameter, count in slot.arrived.items():
                slot.expected[parameter] = max(usual, count, slot.expected.get(parameter, 0))
            if all(slot.arrived[parameter] == slot.expected.get(parameter) for parameter in slot.names):
                slot.position = slot.last_arrival
