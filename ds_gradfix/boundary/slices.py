"""Tensor-parallel ranks that hold the same tensor each send one slice of it, and the receivers join the slices."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist


class Slices:
    """Made anew for each schedule: its first `cut` compares the ranks' tensors, which reads one value on the host."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._count, self._index = dist.get_world_size(group), dist.get_rank(group)
        self._identical: bool | None = None
        self.tensors_differ = False  # proven; zeros and values that are not finite prove neither this nor the opposite

    def cut(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """This rank's slice, padded to the common length; or None if the ranks hold different tensors."""
        flat = tensor.detach().reshape(-1)
        if self._identical is None:
            self._identical = self._looks_identical(flat)
        if not self._identical:
            return None
        length = -(-flat.numel() // self._count)
        part = flat[self._index * length : (self._index + 1) * length]
        return part if part.numel() == length else torch.cat([part, part.new_zeros(length - part.numel())])

    def join(self, part: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        parts = part.new_empty(self._count, part.numel())
        dist.all_gather(list(parts.unbind()), part, group=self._group)
        return parts.view(-1)[: math.prod(shape)].view(shape).detach()

    def _looks_identical(self, flat: torch.Tensor) -> bool:
        """Joining slices of tensors that differ, such as true shards, would be silently wrong. Zeros prove nothing."""
        halves = flat.tensor_split(2)
        marks = torch.stack([half.sum(dtype=torch.float32) for half in halves])
        extremes = torch.cat([marks, -marks])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._group)
        *largest, first, second = extremes.tolist()
        are_finite = all(map(math.isfinite, (*largest, first, second)))
        self.tensors_differ = are_finite and largest != [-first, -second]
        return are_finite and not self.tensors_differ and any(largest)
