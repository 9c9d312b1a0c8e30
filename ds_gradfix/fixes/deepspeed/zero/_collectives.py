"""The one collective with which ZeRO's patches let ranks agree."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from deepspeed.accelerator import get_accelerator

from ....peers.hosts import integers


def least_over_ranks(values: Sequence[int], group: Any) -> list[int]:
    """The minimum of each value over the group. It blocks the host until the result is there."""
    if torch.distributed.get_world_size(group) == 1:
        return list(values)
    tensor = integers(values, get_accelerator().current_device_name())
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, group)
    return tensor.tolist()


def same_on_all_ranks(values: Sequence[int], group: Any) -> list[bool]:
    least = least_over_ranks([*values, *(-value for value in values)], group)
    return [low == -negated_high for low, negated_high in zip(least, least[len(values) :])]
