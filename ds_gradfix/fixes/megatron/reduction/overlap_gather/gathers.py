"""Launch the gathers of some bucket groups once in each step, in an order that does not depend on a rank's data."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.distributed as dist

from .....views.cuda import is_capturing
from .....views.megatron import GatheredGroup, process_groups_of
from ...peers import confirm_peers

_NEVER = 2**31 - 1


def is_pending(group: GatheredGroup) -> bool:
    return not group.param_gather_dispatched or group.param_gather_handle is not None


class Gathers:
    """The dense bucket groups of a model, or those of its experts. Their gathers are launched in `order`."""

    def __init__(self, bucket_groups: Sequence[GatheredGroup]) -> None:
        self.order = list(bucket_groups)[::-1]  # Megatron's guess, until the first step has shown the real order
        self.process_group = process_groups_of(bucket_groups[0])[0]
        self.is_open = False  # this step's gathers have begun, and not all have ended
        self.is_settling = False
        self.unasked: set[GatheredGroup] = set()  # gathered in this step although none of their modules has run
        self._asked: list[GatheredGroup] = []
        self._has_agreed = len(self.order) == 1

    def launch_up_to(self, group: GatheredGroup) -> None:
        """A module of `group` is about to run: launch the gathers that come before its own."""
        self.is_open = True
        self._asked.append(group)
        for earlier in self.order[: self.order.index(group)] if not group.param_gather_dispatched else ():
            if not earlier.param_gather_dispatched:
                earlier.start_param_sync()

    def launch_after(self, group: GatheredGroup) -> None:
        for following in self.order[self.order.index(group) + 1 :][:1]:
            if not following.param_gather_dispatched:
                following.start_param_sync()

    def settle(self) -> None:
        """End all gathers. Other ranks may have launched gathers that this rank has no use for."""
        self.finish([group for group in self.order if is_pending(group)])
        if not self._has_agreed and not is_capturing():
            self._agree()
        self.is_open, self._asked = False, []

    def finish(self, groups: Sequence[GatheredGroup]) -> None:
        self.is_settling = True
        try:
            for group in groups:
                group.finish_param_sync(skip_next_bucket_dispatch=True)
        finally:
            self.is_settling = False
        self.unasked.update(groups)

    def has_left_the_order(self) -> bool:
        places = [self.order.index(group) for group in self._asked]
        return self._has_agreed and places != sorted(places)

    def _agree(self) -> None:
        """Each group takes its earliest place on any rank. All ranks get here straight after their last gather."""
        confirm_peers(self.process_group)
        mine = [self._asked.index(group) if group in self._asked else _NEVER for group in self.order]
        places = torch.tensor(mine, dtype=torch.int32, device=self.order[0].buckets[0].grad_data.device)
        dist.all_reduce(places, op=dist.ReduceOp.MIN, group=self.process_group)
        self.order.sort(key=dict(zip(self.order, places.tolist())).__getitem__)
        self._has_agreed = True
