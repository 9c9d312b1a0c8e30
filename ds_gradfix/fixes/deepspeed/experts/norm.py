"""What the experts add to the norm of a model whose gradients are not partitioned."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Iterable

if TYPE_CHECKING:
    import torch


def expert_groups() -> dict[str, Any]:
    """The expert-parallel groups of every model in this process."""
    from deepspeed.utils import groups

    return groups._EXPERT_PARALLEL_GROUP


def experts_among(parameters: Iterable[Any]) -> list[Any]:
    marked = [each for each in parameters if not getattr(each, "allreduce", True)]
    return [each for each in marked if getattr(each, "group_name", None) in expert_groups()]


def share_of_norm(experts: list[Any], mpu: Any, order: float = 2) -> torch.Tensor:
    """The norm of the experts that this rank must count, if the model-parallel ranks each count theirs.

    That is the experts of its whole expert-parallel group, less those of which another slice holds a copy.
    """
    import torch
    import torch.distributed as dist
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.utils import bwc_tensor_model_parallel_rank, is_model_parallel_parameter
    from deepspeed.utils import groups

    is_first_slice = bwc_tensor_model_parallel_rank(mpu) == 0
    are_sliced = groups._get_expert_model_parallel_world_size() > 1
    zero = torch.zeros((), device=get_accelerator().current_device_name())
    norms = [zero]
    for name in sorted({each.group_name for each in experts}):
        mine = [each for each in experts if each.group_name == name and each.grad is not None]
        if are_sliced and not is_first_slice:
            mine = list(filter(is_model_parallel_parameter, mine))
        local = torch.stack([zero, *(each.grad.detach().float().norm(order) for each in mine)]).norm(order)
        total = local if order == math.inf else local**order
        dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, expert_groups()[name])
        norms.append(total if order == math.inf else total ** (1 / order))
    return torch.stack(norms).norm(order) if are_sliced or is_first_slice else zero
