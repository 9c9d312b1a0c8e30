"""What the patches of the gradient norm have in common."""

from __future__ import annotations

from typing import Any


def count_in_norm(parameter: Any, dimension: int) -> bool:
    """Mark a shard, and say if the mark is new. Megatron takes an unmarked one for a copy, counted on one rank only."""
    if not parameter.requires_grad or getattr(parameter, "tensor_model_parallel", False):
        return False
    parameter.tensor_model_parallel = True
    if getattr(parameter, "partition_dim", -1) < 0:
        parameter.partition_dim, parameter.partition_stride = dimension, 1
    return True
