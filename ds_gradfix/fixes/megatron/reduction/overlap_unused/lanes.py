"""Let the ranks that reduce some bucket groups agree on the order in which backward completes them."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.distributed as dist

from .....views.cuda import is_capturing
from .....views.megatron import BucketGroup, process_groups_of

_NEVER = 2**31 - 1


class Lane:
    """The dense bucket groups of a model, or those of its experts: each kind is reduced among its own set of ranks."""

    def __init__(self, bucket_groups: Sequence[BucketGroup]) -> None:
        self.bucket_groups = list(bucket_groups)
        self.process_groups = process_groups_of(bucket_groups[0])
        self.places = [_NEVER] * len(bucket_groups)
        self._was_overruled = False  # the agreed order is not the one in which this rank completed the groups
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
        self._was_overruled = self._differs(positions)
        self._next_agreement = 2 * self._steps if _NEVER in self.places and len(self.places) > 1 else 0

    def is_overruled(self, positions: Sequence[int | None]) -> bool:
        """Whether this rank still completes the groups in an order that, at the last agreement, was not everyone's."""
        return self._was_overruled and self._differs(positions)

    def _differs(self, positions: Sequence[int | None]) -> bool:
        pairs = enumerate(zip(self.places, positions))
        agreed = sorted((place, index, at) for index, (place, at) in pairs if at is not None and place != _NEVER)
        mine = [at for _, _, at in agreed]
        return mine != sorted(mine)
