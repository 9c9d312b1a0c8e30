"""This rank's copy of the tied word embedding."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from ....views.megatron import ParallelConfig, embedding_group, unwrapped

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


class Copy(enum.IntEnum):
    ELSEWHERE = 0  # this stage is outside the embedding group
    UNTIED = 1
    FROZEN = 2
    FROZEN_LATE = 3  # after it got its gradient buffer
    TRAINABLE = 4
    UNUSED = 5  # trainable, but this step gave it no gradient tensor


def has_gradient(weight: torch.nn.Parameter) -> bool:
    return hasattr(weight, "main_grad") or hasattr(weight, "fsdp_managed_main_grad") or weight.grad is not None


def local_copy(
    model: list[torch.nn.Module], config: ParallelConfig, pipeline: ProcessGroup, embeddings: ProcessGroup | None = None
) -> tuple[Copy, torch.nn.Parameter | None]:
    import torch.distributed as dist

    group = embedding_group(embeddings)
    if group is None or dist.get_world_size(group) <= 1:
        return Copy.ELSEWHERE, None
    stage, predicts_ahead = dist.get_rank(pipeline), getattr(config, "mtp_num_layers", None)
    in_last_chunk = stage > 0 and (predicts_ahead or stage == dist.get_world_size(pipeline) - 1)
    chunk = unwrapped(model[-1 if in_last_chunk else 0])
    is_tied = chunk.share_embeddings_and_output_weights or predicts_ahead
    weight = chunk.shared_embedding_or_output_weight() if is_tied else None
    if weight is None:
        return Copy.UNTIED, None
    if not weight.requires_grad:
        return Copy.FROZEN_LATE if has_gradient(weight) else Copy.FROZEN, weight
    return Copy.TRAINABLE if has_gradient(weight) else Copy.UNUSED, weight
