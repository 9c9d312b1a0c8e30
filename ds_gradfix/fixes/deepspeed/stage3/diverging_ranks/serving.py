"""Take part in a gather or a reduction that this rank may not have asked for, and leave its own pass as it is."""

from __future__ import annotations

from typing import Any, Collection, Iterator, Sequence

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator

from .....views.parameter import Param, gradient_of
from .....views.stage3 import Stage3, average_and_scatter


def gather(params: Sequence[Param], wanted: Collection[int]) -> list[Param]:
    """Fill those that are `wanted`, and return them. The others may be in use or in flight, so they are not touched."""
    filled = []
    for dtype in sorted({param.ds_tensor.dtype for param in params}, key=str):
        alike = [param for param in params if param.ds_tensor.dtype == dtype]
        group = alike[0].ds_process_group
        ours = torch.cat([param.ds_tensor.to(get_accelerator().current_device_name()) for param in alike])
        by_rank = ours.new_empty(comm.get_world_size(group), len(ours))
        comm.allgather_fn(by_rank.view(-1), ours, group=group)
        for param, shards in zip(alike, by_rank.split([param.ds_tensor.numel() for param in alike], dim=1)):
            if param.ds_id in wanted:
                param.data = shards.contiguous().view(-1)[: param.ds_numel].view(param.ds_shape)
                filled.append(param)
    return filled


class _WithGradient:
    """A parameter with another gradient. DeepSpeed clears `grad`, and the real one may be waiting for its turn."""

    def __init__(self, param: Param, grad: torch.Tensor) -> None:
        self._param, self.grad = param, grad

    def __getattr__(self, name: str) -> Any:
        return getattr(self._param, name)


def reduce(optimizer: Stage3, params: Sequence[Param], dtype: torch.dtype, own: Collection[int]) -> None:
    """Add to every rank's sums. This rank gives its gradients of `own`, and zeros for the others."""
    accelerator, stream = get_accelerator(), optimizer.reduce_and_partition_stream
    like = torch.empty(0, device=accelerator.current_device_name()).to(dtype)
    for bucket in _buckets(params, optimizer.reduce_bucket_size):
        if not accelerator.resolves_data_dependency():
            stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(stream):
            stand_ins: list[Any] = [
                _WithGradient(
                    param, gradient_of(param).to(dtype) if param.ds_id in own else like.new_zeros(param.ds_shape)
                )
                for param in bucket
            ]
            optimizer.partition_grads(stand_ins, average_and_scatter(optimizer, stand_ins, dtype))
        if not accelerator.resolves_data_dependency():  # or the zeros of many buckets would pile up
            stream.synchronize()


def _buckets(params: Sequence[Param], capacity: int) -> Iterator[list[Param]]:
    bucket: list[Param] = []
    elements = 0
    for param in params:
        if bucket and elements + param.ds_numel > capacity:
            yield bucket
            bucket, elements = [], 0
        bucket.append(param)
        elements += param.ds_numel
    yield bucket
