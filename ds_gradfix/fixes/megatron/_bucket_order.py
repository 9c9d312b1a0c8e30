"""Let the ranks that reduce some bucket groups agree on the order in which backward completes them."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist

from ._targets import is_capturing

_NEVER = 2**31 - 1
_PROCESS_GROUPS = (
    "data_parallel_group",
    "intra_distributed_optimizer_instance_group",
    "inter_distributed_optimizer_instance_group",
)


class Lane:
    """The dense bucket groups of a model, or those of its experts, which are reduced among other ranks."""

    def __init__(self, bucket_groups: Sequence[Any]) -> None:
        self.bucket_groups = list(bucket_groups)
        found = (getattr(bucket_groups[0], name, None) for name in _PROCESS_GROUPS)
        self.process_groups = [group for group in found if group is not None]
        self.places = [_NEVER] * len(bucket_groups)
        self._steps, self._next_agreement = 0, 1

    def end_step(self) -> bool:
        """Whether to `agree` now: after step 1 and, while a rank has never completed some group, steps 2, 4, 8..."""
        self._steps += 1
        return 0 < self._next_agreement <= self._steps and not is_capturing()

    def agree(self, positions: Sequence[int | None]) -> None:
        """Give each group, in `places`, its latest position on any rank."""
        device = self.bucket_groups[0].buckets[0].grad_data.device
        places = torch.tensor([_NEVER if at is None else at for at in positions], dtype=torch.int32, device=device)
        for group in self.process_groups:
            dist.all_reduce(places, op=dist.ReduceOp.MAX, group=group)
        self.places = places.tolist()
        self._next_agreement = 2 * self._steps if _NEVER in self.places and len(self.places) > 1 else 0
