"""Learn whether weights may have been written since the last step, with no Python call for each parameter."""

from __future__ import annotations

import weakref
import zlib
from operator import attrgetter
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from .....errors import GradfixError
from .....views.layout import Piece
from .....views.layout.deepspeed_masters import Optimizers
from .....views.parameter import Param
from .....views.zero import travels_in
from ...zero._collectives import least_over_ranks
from .fingerprints import batches_of, fingerprint
from .parts import Part, written_among

_VERSION, _PARTITION_VERSION = attrgetter("_version"), attrgetter("ds_tensor._version")


class Watch:
    _all: ClassVar[weakref.WeakSet[Watch]] = weakref.WeakSet()

    def __init__(self, optimizers: Optimizers) -> None:
        self._params = optimizers.parameters()
        by_id = {id(param): param for param in self._params}
        self._pieces = [
            (by_id[piece.parameter], master, piece)
            for master, pieces in optimizers.masters()
            for piece in pieces
            if piece.length
        ]
        self._overruled: set[int] = set()  # the ids of parameters whose master copy the script has set itself
        self._all.add(self)

    @classmethod
    def overrule(cls, param: Param) -> None:
        for watch in cls._all:
            watch._overruled.add(id(param))

    def note_step(self) -> None:
        """The weights and their master copies now agree."""
        self._overruled.clear()

    def has_moved(self) -> bool:
        return False

    def suspects(self) -> list[Part]:
        """The parts that may have been written. It involves no other rank."""
        raise NotImplementedError

    def written_before_step(self) -> list[Part]:
        """All ranks of the optimizer must call it."""
        raise NotImplementedError


def _changed(params: list[Any], old: list[int], new: list[int]) -> set[int]:
    return set() if old == new else {id(param) for param, was, now in zip(params, old, new) if was != now}


def _values_of(param: Param, piece: Piece) -> torch.Tensor:
    return param.detach().reshape(-1).narrow(0, piece.start, piece.length)


def _unrounded_values_of(param: Any, piece: Piece) -> torch.Tensor:
    """Under `torch_autocast`, ZeRO-3 gathers in half precision. That rounding must not count as a write."""
    values = _values_of(param, piece)
    if travels_in(param) == param.dtype:
        return values
    partition = param.ds_tensor.data[: piece.length].to(values.device)
    return torch.where(values == partition.to(travels_in(param)), partition, values)


class PartitionWatch(Watch):
    """For ZeRO-3, where `GatheredParameters` copies what the script wrote to the partition, which autograd counts."""

    def __init__(self, optimizers: Optimizers) -> None:
        super().__init__(optimizers)
        self.note_step()

    def note_step(self) -> None:
        super().note_step()
        self._versions = list(map(_VERSION, self._params))
        self._partition_versions = list(map(_PARTITION_VERSION, self._params))

    def suspects(self) -> list[Part]:
        partitioned = _changed(self._params, self._partition_versions, list(map(_PARTITION_VERSION, self._params)))
        in_place = _changed(self._params, self._versions, list(map(_VERSION, self._params)))
        found = []
        for param, master, piece in self._pieces if partitioned or in_place else ():
            is_whole = param.ds_persist and param.numel() == param.ds_numel  # so the script can write it like any other
            if id(param) in self._overruled:
                continue
            if id(param) in in_place and is_whole:
                found.append(Part(param, master, piece, _unrounded_values_of(param, piece)))
            elif id(param) in partitioned:
                found.append(Part(param, master, piece, param.ds_tensor.data[: piece.length]))
        return found

    def written_before_step(self) -> list[Part]:
        written = written_among(self.suspects())
        for part in written:  # a step that is skipped gathers them anew from the partitions
            part.param.ds_tensor.data[: part.piece.length].copy_(part.values)
        return written


def _own_weights(wrapper: Any) -> list[torch.Tensor]:
    """The weights that this rank has masters of. Not cached, since `offload_states` replaces the buffers."""
    for name in ("parallel_partitioned_bit16_groups", "bf16_partitioned_groups"):
        if hasattr(wrapper, name):
            ranks = map(dist.get_rank, wrapper.real_dp_process_group)
            return [partitions[rank] for partitions, rank in zip(getattr(wrapper, name), ranks)]
    return getattr(wrapper, "fp16_groups_flat", None) or [param for group in wrapper.fp16_groups for param in group]


class WholeWatch(Watch):
    """For whole weights. Autograd does not count a write through `.data`, so their values are looked at."""

    def __init__(self, optimizers: Optimizers, wrapper: Any) -> None:
        super().__init__(optimizers)
        self._wrapper = wrapper
        self._sizes = {id(param): param.numel() for param in self._params}
        self._batches = batches_of(_own_weights(wrapper))
        is_plain = all(type(param.data) is torch.Tensor and param.element_size() > 1 for param in self._params)
        self._can_be_read = is_plain and len({param.device for param in self._params}) == 1
        self._group = getattr(wrapper, "dp_process_group", None)
        self._is_shared = hasattr(wrapper, "real_dp_process_group") and dist.get_world_size(self._group) > 1
        self.note_step()

    def note_step(self) -> None:
        super().note_step()
        self._addresses = list(map(torch.Tensor.data_ptr, self._params))
        self._versions = [] if self._can_be_read else list(map(_VERSION, self._params))
        self._fingerprint = self._take_fingerprint()

    def has_moved(self) -> bool:
        return self._addresses != list(map(torch.Tensor.data_ptr, self._params))

    def suspects(self) -> list[Part]:
        return [
            Part(param, master, piece, _values_of(param, piece))
            for param, master, piece in self._pieces
            if id(param) not in self._overruled and param.numel() == self._sizes[id(param)]
        ]

    def written_before_step(self) -> list[Part]:
        """If nothing was written, the host waits for the device only once."""
        if not self._can_be_read:
            is_touched = self.has_moved() or self._versions != list(map(_VERSION, self._params))
            return written_among(self.suspects()) if is_touched else []
        now = self._take_fingerprint()
        if now is None or self._fingerprint is None or self.has_moved():
            has_changed = torch.ones((), dtype=torch.int32, device=self._params[0].device)
        else:
            has_changed = (now != self._fingerprint).any().int()
        if self._is_shared:
            dist.all_reduce(has_changed, dist.ReduceOp.MAX, self._group)
        if not has_changed:
            return []
        written = written_among(self.suspects())
        if self._is_shared:
            self._refuse_if_ranks_differ(bool(written))
        return written

    def _take_fingerprint(self) -> torch.Tensor | None:
        """None for weights that are offloaded, quantised or spread over devices."""
        if not self._can_be_read or not all(getattr(self._wrapper, "parallel_partitioned_bit16_groups", ())):
            return None
        return fingerprint(_own_weights(self._wrapper), self._batches)

    def _refuse_if_ranks_differ(self, has_written: bool) -> None:
        """Each rank would adopt its own partition, which makes one model of parts of several."""
        replicated = [param for param in self._params if getattr(param, "allreduce", True)]  # leaves out experts
        digest = zlib.crc32(str(fingerprint(replicated, batches_of(replicated)).tolist() if replicated else 0).encode())
        none_has, least, negated_most = least_over_ranks([not has_written, digest, -digest], self._group)
        if not none_has and least != -negated_most:
            raise GradfixError(
                "the script has written weights since the last step, and the data-parallel ranks now hold different "
                "ones. Write the same values on every rank, or put the weights back before engine.step()."
            )
