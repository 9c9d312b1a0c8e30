"""Where each of DeepSpeed's optimizer wrappers keeps its master copies."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
import torch.distributed as dist

from . import Holding, Piece, UnknownLayout, full_numel, whole


def _flat(
    master: torch.Tensor, parameters: Sequence[torch.Tensor], rank: int = 0, offsets: Iterable[int] | None = None
) -> Holding:
    """`master` is this rank's equal part of the parameters, laid end to end."""
    first, last = rank * master.numel(), (rank + 1) * master.numel()
    sizes = [parameter.numel() for parameter in parameters]
    pieces = []
    for parameter, size, offset in zip(parameters, sizes, offsets or itertools.accumulate([0, *sizes])):
        start, stop = max(offset, first), min(offset + size, last)
        if start < stop:
            pieces.append(Piece(id(parameter), start - offset, start - first, stop - start))
    return Holding(master, tuple(pieces))


def partition_of(parameter: Any, offset: int = 0) -> Piece:
    """This rank's part of a ZeRO-3 parameter, without its padding."""
    size = parameter.ds_tensor.ds_numel
    start = size * dist.get_rank(parameter.ds_process_group)
    return Piece(id(parameter), start, offset, max(0, min(size, full_numel(parameter) - start)))


def _zero_1_and_2(optimizer: Any) -> list[Holding]:
    ranks = map(dist.get_rank, optimizer.real_dp_process_group)
    offsets = getattr(optimizer, "round_robin_bit16_offsets", itertools.repeat(None))  # where they are aligned
    masters = optimizer.single_partition_of_fp32_groups
    return list(map(_flat, masters, optimizer.round_robin_bit16_groups, ranks, offsets))


def _zero_3(optimizer: Any) -> list[Holding]:
    return [
        Holding(
            master, tuple(map(partition_of, group, itertools.accumulate([0, *(p.ds_tensor.ds_numel for p in group)])))
        )
        for master, group in zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups)
    ]


def _bf16(optimizer: Any) -> list[Holding]:
    ranks = map(dist.get_rank, optimizer.real_dp_process_group)
    return list(map(_flat, optimizer.fp32_groups_flat_partition, optimizer.bf16_groups, ranks))


def _fused_fp16(optimizer: Any) -> list[Holding]:
    return list(map(_flat, optimizer.fp32_groups_flat, optimizer.fp16_groups))


def _unfused_fp16(optimizer: Any) -> list[Holding]:
    return list(map(whole, itertools.chain(*optimizer.fp16_groups), itertools.chain(*optimizer.fp32_groups)))


class _Wrapper(NamedTuple):
    groups: str  # the attribute that lists the model's parameters
    masters: Callable[[Any], list[Holding]]


# By exact name: subclasses such as MiCS, ZenFlow and SuperOffload shard or step in ways of their own.
_WRAPPERS = {
    "DeepSpeedZeroOptimizer": _Wrapper("bit16_groups", _zero_1_and_2),
    "DeepSpeedZeroOptimizer_Stage3": _Wrapper("fp16_groups", _zero_3),
    "BF16_Optimizer": _Wrapper("bf16_groups", _bf16),
    "FP16_Optimizer": _Wrapper("fp16_groups", _fused_fp16),
    "FP16_UnfusedOptimizer": _Wrapper("fp16_groups", _unfused_fp16),
}


class Optimizers:
    """An engine's optimizer: a torch optimizer, alone or inside one of DeepSpeed's wrappers."""

    def __init__(self, engine: Any) -> None:
        self._outer = outer = engine.optimizer
        self._wrapper = _WRAPPERS.get(type(outer).__name__)
        self.is_wrapped = self._wrapper is not None
        inner = outer.optimizer if self.is_wrapped else outer
        if inner is None or type(inner).__name__ == "DummyOptim":
            raise UnknownLayout("the engine has no optimizer")
        if not isinstance(inner, torch.optim.Optimizer) or inner is not getattr(engine, "basic_optimizer", inner):
            raise UnknownLayout(f"the optimizer is a {type(inner).__name__}, whose layout is not known")
        backup = getattr(outer, "backup_optimizer", None)  # steps what ZeRO-3 does not offload
        self.inner: list[torch.optim.Optimizer] = [inner] if backup is None else [inner, backup]

    def parameters(self) -> list[torch.Tensor]:
        if self._wrapper is None:
            return [parameter for group in self._outer.param_groups for parameter in group["params"]]
        return list(itertools.chain(*getattr(self._outer, self._wrapper.groups)))

    def masters(self) -> list[Holding]:
        return list(map(whole, self.parameters())) if self._wrapper is None else self._wrapper.masters(self._outer)
