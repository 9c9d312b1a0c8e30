"""Find the weights that have been written since the last step, with no Python call for each parameter."""

from __future__ import annotations

import weakref
from operator import attrgetter
from typing import Any, ClassVar, Iterator, NamedTuple

import torch

from .....views.layout import Piece
from .....views.layout.deepspeed_masters import Optimizers

_VERSION, _PARTITION_VERSION = attrgetter("_version"), attrgetter("ds_tensor._version")
_SAMPLES = 16  # of each parameter
_CLOSE_STEPS = 2  # after a start or a load: scripts write once before their first step, or after every one
_INTEGERS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}


class Part(NamedTuple):
    """What this rank's master copy holds of one parameter."""

    param: Any
    master: torch.Tensor
    piece: Piece


def _changed(params: list[Any], old: list[int], new: list[int]) -> set[int]:
    return set() if old == new else {id(param) for param, was, now in zip(params, old, new) if was != now}


class Watch:
    _all: ClassVar[weakref.WeakSet[Watch]] = weakref.WeakSet()

    def __init__(self, optimizers: Optimizers) -> None:
        self._params = optimizers.parameters()
        by_id = {id(param): param for param in self._params}
        self._parts_by_master = [
            [Part(by_id[piece.parameter], master, piece) for piece in pieces if piece.length]
            for master, pieces in optimizers.masters()
        ]
        self._parts = [part for parts in self._parts_by_master for part in parts]
        self.overruled: set[int] = set()  # the ids of parameters whose master copy the script has set itself
        self._all.add(self)

    @classmethod
    def overrule(cls, param: torch.Tensor) -> None:
        for watch in cls._all:
            watch.overruled.add(id(param))

    def start_over(self) -> None:
        self.note_step()

    def note_step(self) -> None:
        """The weights and their master copies now agree."""
        self.overruled.clear()
        self._versions = list(map(_VERSION, self._params))

    def has_moved(self) -> bool:
        return False

    def writes(self) -> Iterator[tuple[Part, torch.Tensor]]:
        """The parts that may have been written, each with its values."""
        raise NotImplementedError

    def _written_in_place(self) -> set[int]:
        return _changed(self._params, self._versions, list(map(_VERSION, self._params)))


class PartitionWatch(Watch):
    """For ZeRO-3, where `GatheredParameters` copies what the script wrote to the partition, which autograd counts."""

    def __init__(self, optimizers: Optimizers) -> None:
        super().__init__(optimizers)
        self.start_over()

    def note_step(self) -> None:
        super().note_step()
        self._partition_versions = list(map(_PARTITION_VERSION, self._params))

    def writes(self) -> Iterator[tuple[Part, torch.Tensor]]:
        partitioned = _changed(self._params, self._partition_versions, list(map(_PARTITION_VERSION, self._params)))
        in_place = self._written_in_place()
        for part in self._parts if partitioned or in_place else ():
            param, _, piece = part
            if piece.parameter in partitioned:
                yield part, param.ds_tensor.data[: piece.length]
            elif piece.parameter in in_place and param.ds_persist and param.numel() == param.ds_numel:
                # A small weight stays gathered, so the script can write it like any other.
                yield part, param.ds_tensor.data[: piece.length].copy_(_values_of(part))


def _values_of(part: Part) -> torch.Tensor:
    return part.param.detach().reshape(-1).narrow(0, part.piece.start, part.piece.length)


def _rounded_masters(wrapper: Any) -> list[torch.Tensor]:
    """The weights, laid out like the masters. Asked anew each time, since `offload_states` replaces the buffers."""
    for name in ("parallel_partitioned_bit16_groups", "bf16_partitioned_groups"):
        if hasattr(wrapper, name):
            ranks = map(torch.distributed.get_rank, wrapper.real_dp_process_group)
            return [partitions[rank] for partitions, rank in zip(getattr(wrapper, name), ranks)]
    return getattr(wrapper, "fp16_groups_flat", None) or [param for group in wrapper.fp16_groups for param in group]


class WholeWatch(Watch):
    """For whole weights. Autograd does not count a write through `.data`, so their values are looked at as well.

    An ordinary step looks at a sample. A close look adds a checksum of every element.
    """

    def __init__(self, optimizers: Optimizers, wrapper: Any) -> None:
        super().__init__(optimizers)
        self._wrapper = wrapper
        self._sizes = {id(param): param.numel() for param in self._params}
        steps = torch.arange(_SAMPLES)
        self._places = [
            torch.cat([steps[:0], *(p.offset + steps * (p.length - 1) // (_SAMPLES - 1) for _, _, p in parts)])
            for parts in self._parts_by_master
        ]
        self._places = [places.to(self._params[0].device) for places in self._places]
        is_plain = all(type(param.data) is torch.Tensor and param.dtype in _INTEGERS for param in self._params)
        self._can_be_read = is_plain and bool(self._parts) and len({param.device for param in self._params}) == 1
        self._writes_unseen = False  # the script is known to write through `.data`
        self.start_over()

    def start_over(self) -> None:
        self._close_steps = _CLOSE_STEPS + 1
        self.note_step()

    def note_step(self) -> None:
        super().note_step()
        self._close_steps -= 1
        self._addresses = list(map(torch.Tensor.data_ptr, self._params))
        self._is_close = self._writes_unseen or self._close_steps > 0
        self._marks = self._take_marks()

    def has_moved(self) -> bool:
        return self._addresses != list(map(torch.Tensor.data_ptr, self._params))

    def writes(self) -> Iterator[tuple[Part, torch.Tensor]]:
        addresses = list(map(torch.Tensor.data_ptr, self._params))
        written = self._written_in_place() | _changed(self._params, self._addresses, addresses)
        unseen = self._changed_in_value() - written
        if unseen and not self._is_close:
            unseen = set(self._sizes)  # others may have been written where no sample lies
        self._writes_unseen |= bool(unseen)
        written |= unseen
        for part in self._parts if written else ():
            if part.piece.parameter in written and part.param.numel() == self._sizes[part.piece.parameter]:
                yield part, _values_of(part)

    @torch.no_grad()
    def _take_marks(self) -> torch.Tensor | None:
        """A row for each part. None for weights that are offloaded, quantised or spread over devices."""
        if not self._can_be_read or getattr(self._wrapper, "offloaded_states", None):
            return None
        weights = _rounded_masters(self._wrapper)
        marks = torch.cat(list(map(torch.take, weights, self._places))).float().view(torch.int32).view(-1, _SAMPLES)
        if not self._is_close:
            return marks
        sums = [_checksum(flat, piece) for flat, parts in zip(weights, self._parts_by_master) for _, _, piece in parts]
        return torch.cat([marks, torch.stack(sums)[:, None]], 1)

    def _changed_in_value(self) -> set[int]:
        """The host waits for it."""
        marks = self._take_marks()
        if marks is None or self._marks is None:
            return set()
        differs = (marks != self._marks).any(1).tolist()
        return {part.piece.parameter for part, flag in zip(self._parts, differs) if flag} if any(differs) else set()


def _checksum(flat: torch.Tensor, piece: Piece) -> torch.Tensor:
    integers = _INTEGERS[flat.dtype]  # a sum in a wider type would copy the tensor
    return flat.detach().reshape(-1).narrow(0, piece.offset, piece.length).view(integers).sum(dtype=integers).int()
