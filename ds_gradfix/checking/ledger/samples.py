"""The fixed elements of each parameter that the check follows, and how to read them wherever they lie."""

from __future__ import annotations

import bisect
import functools
import itertools
from typing import Iterable, NamedTuple, Sequence

import torch

from ...views.layout import Holding, Layout, Piece

PER_TENSOR, PER_TABLE = 64, 4096
HOST = torch.device("cpu")
_MOST_SAMPLES = 2**18  # in a row: 4,096 tensors get all of theirs
_MOST_SHAPES = 256
_GOLDEN_RATIO = 0.6180339887498949


@functools.lru_cache(maxsize=1024)
def positions(numel: int, most: int) -> tuple[int, ...]:
    """One element in each of `most` equal stretches, and both ends. A fixed stride could keep to one column."""
    if numel <= most:
        return tuple(range(numel))
    bounds = [stretch * numel // most for stretch in range(most + 1)]
    inner = (a + int((b - a) * (n * _GOLDEN_RATIO % 1)) for n, (a, b) in enumerate(zip(bounds, bounds[1:-1])))
    return (*inner, numel - 1)


def stride_for(counts: Iterable[int]) -> int:
    """A row keeps every so many of each tensor's samples. It is a power of two, so a longer row's is a multiple."""
    return min(1 << max(0, (sum(counts) - 1) // _MOST_SAMPLES).bit_length(), PER_TENSOR // 4)


def indices(values: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.long, device="cpu").to(device, non_blocking=True)


def owners_of(counts: Sequence[int]) -> torch.Tensor:
    """On the host: for each slot of a row, the index of its tensor."""
    return torch.arange(len(counts), device=HOST).repeat_interleave(indices(counts, HOST))


def floats(values: Sequence[object], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def take(tensor: torch.Tensor, at: torch.Tensor, buffer: torch.Tensor | None = None) -> torch.Tensor:
    """Like `tensor.flatten()[at]`, without a flat copy, and for sparse tensors too. May write to `buffer`."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.detach()
    if not tensor.is_sparse:
        return torch.take(tensor, at, out=buffer if buffer is not None and buffer.dtype is tensor.dtype else None)
    width = tensor.numel() // len(tensor)
    rows = tensor.index_select(0, at.div(width, rounding_mode="floor")).to_dense()
    return rows.reshape(len(at), width).gather(1, (at % width).unsqueeze(1)).squeeze(1)


class Places:
    """Where to sample a tensor that is no parameter."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, torch.device], torch.Tensor] = {}

    def of(self, tensor: torch.Tensor, most: int) -> torch.Tensor:
        """`most` places, some of them twice in a small tensor."""
        key = tensor.numel(), most, tensor.device
        if key not in self._known:
            if len(self._known) >= _MOST_SHAPES:
                self._known.clear()
            with torch.inference_mode(False):
                self._known[key] = indices((positions(tensor.numel(), most) * most)[:most], tensor.device)
        return self._known[key]


class _Route(NamedTuple):
    places: torch.Tensor  # in the holding's tensor
    slots: torch.Tensor  # in a row


class Samples:
    """A row holds one value for each sampled element of each of this rank's parameters, in the layout's order."""

    def __init__(self, layout: Layout) -> None:
        self.device = layout.device
        self.parameters = [each.parameter for each in layout.parameters]
        self.numels = [each.identity.numel for each in layout.parameters]
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        # A tied weight may be an embedding on another stage, and needs the same samples.
        kinds = [
            (n, PER_TABLE if each.is_table or each.tied else PER_TENSOR)
            for n, each in zip(self.numels, layout.parameters)
        ]
        self.full_counts = list(map(min, kinds))
        self.stride = stride_for(self.full_counts)
        kept = {kind: positions(*kind)[:: self.stride] for kind in set(kinds)}
        self._positions = [kept[kind] for kind in kinds]
        self.counts = list(map(len, self._positions))
        self.starts = list(itertools.accumulate([0, *self.counts]))
        self.length = self.starts[-1]
        self.owners = owners_of(self.counts).to(self.device, non_blocking=True)
        places = {kind: indices(each, self.device) for kind, each in kept.items()}
        self.places = [places[kind] for kind in kinds]
        self._routes: dict[tuple[tuple[Piece, ...], torch.device], _Route] = {}

    def row(self, fill: float = 0.0) -> torch.Tensor:
        return torch.full((self.length,), fill, dtype=torch.float32, device=self.device)

    def slots_of(self, parameters: Sequence[int]) -> torch.Tensor:
        """Those of the parameters with these indices, one after another."""
        counts = [self.counts[index] for index in parameters]
        moves = [self.starts[index] - start for index, start in zip(parameters, itertools.accumulate([0, *counts]))]
        by_slot = indices(moves, HOST).repeat_interleave(indices(counts, HOST))
        return (by_slot + torch.arange(len(by_slot), device=HOST)).to(self.device, non_blocking=True)

    def by_parameter(self, row: torch.Tensor) -> torch.Tensor:
        return row.new_zeros(len(self.counts)).index_add_(0, self.owners, row)

    def spread(self, values: Sequence[float]) -> torch.Tensor:
        """A row from one value for each parameter."""
        return floats(values, self.device)[self.owners]

    @torch.no_grad()
    def read(self, holdings: Iterable[Holding], into: torch.Tensor, if_not_finite: float | None = None) -> torch.Tensor:
        """Write what the holdings have to the row `into`. The other slots keep their values."""
        values: dict[torch.device, list[torch.Tensor]] = {}
        slots: dict[torch.device, list[torch.Tensor]] = {}
        for tensor, pieces in holdings:
            device = tensor.device
            route = self._route(pieces, device)
            values.setdefault(device, []).append(take(tensor, route.places))
            slots.setdefault(device, []).append(route.slots)
        for device, parts in values.items():
            read = torch.cat(parts).to(self.device, torch.float32, non_blocking=True)
            read = read if if_not_finite is None else read.nan_to_num_(*[if_not_finite] * 3)
            into.index_copy_(0, torch.cat(slots[device]), read)
        return into

    def held_by(self, holdings: Iterable[Holding]) -> torch.Tensor:
        """A row that is true in the slots that the holdings have."""
        held = torch.zeros(self.length, dtype=torch.bool, device=self.device)
        slots = [self._route(pieces, tensor.device).slots for tensor, pieces in holdings]
        return held.index_fill_(0, torch.cat(slots), True) if slots else held

    def _route(self, pieces: tuple[Piece, ...], device: torch.device) -> _Route:
        if (pieces, device) not in self._routes:
            places: list[int] = []
            slots: list[int] = []
            for piece in pieces:
                if (index := self.index_of.get(piece.parameter)) is not None:
                    sampled, row_start = self._positions[index], self.starts[index]
                    first, last = (bisect.bisect_left(sampled, piece.start + n) for n in (0, piece.length))
                    places += [position - piece.start + piece.offset for position in sampled[first:last]]
                    slots += range(row_start + first, row_start + last)
            self._routes[pieces, device] = _Route(indices(places, device), indices(slots, self.device))
        return self._routes[pieces, device]
