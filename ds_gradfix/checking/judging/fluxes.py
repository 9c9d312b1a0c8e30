"""Sum one rank's fluxes, so that the sums can be added over the ranks."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any, Hashable, Iterable, NamedTuple, Sequence

import torch
import torch.distributed as dist

from ..deep.books import FLUX, SIZE, UNDERFLOW, Books, Call, FluxEntry, Role, Side
from ..ledger.samples import HOST

_SAME = 2e-3  # copies of a gradient differ only by the order of a kernel's additions
_EXCUSED = (Role.TRUSTED, Role.JUDGED, Role.CHOSEN, Role.UNJUDGED)
# For each backward pass. LOST is the flux that enters and never arrives, with the defects of excused calls left out.
# JOINT is the same, as measured where it can be lost, and so without the rounding of the rest of the model.
# OWN_LOSS is the flux of a loss that differs between the tensor-parallel ranks.
LOST, CHOSEN, LOSS, OWN_LOSS, SQUARES, DOUBT, JOINT, JOINT_SQUARES = range(8)
# For each name of a call.
DEFECTS, SIZES = range(2)  # sums of squares; the doubts, received times passed, received squared and the calls follow


class Names(NamedTuple):
    """Of the calls and places that the verdict may speak of."""

    judged: list[str]
    joint: list[str]
    chosen: list[str]
    collectives: list[str]  # outside any Function, whose results reach a loss
    unfollowed: list[str]
    gaps: list[str]
    fruitless: list[str]

    @classmethod
    def of(cls, books: Books) -> Names:
        calls, roles = {entry.call for entry in books.entries}, (Role.JUDGED, Role.JOINT, Role.CHOSEN)
        by_role = ([call.name for call in calls if call.role is role] for role in roles)
        origins = ([each.name for each in books.origins if each.is_followed is wanted] for wanted in (True, False))
        unjudged = [f"the backward of {call.name}: {call.why_unjudged}" for call in calls if call.role is Role.UNJUDGED]
        return cls.merged([(*by_role, *origins, [*unjudged, *books.gaps], books.fruitless)])

    @classmethod
    def merged(cls, everyones: Iterable[Sequence[Iterable[str]]]) -> Names:
        return cls(*(sorted(set().union(*lists)) for lists in zip(*everyones)))


@dataclasses.dataclass
class Flow:
    """Through one call in one pass."""

    received: float = 0.0
    passed: float = 0.0
    received_squares: float = 0.0
    passed_squares: float = 0.0
    underflow: float = 0.0  # squared
    is_shared: bool = False  # with the other tensor-parallel ranks

    def add(self, side: Side, measure: Sequence[float], share: float) -> None:
        self.is_shared |= share < 1
        self.underflow += share * measure[UNDERFLOW] ** 2
        if side is Side.RECEIVED:
            self.received += share * measure[FLUX]
            self.received_squares += share * measure[SIZE] ** 2
        else:
            self.passed += share * measure[FLUX]
            self.passed_squares += share * measure[SIZE] ** 2

    @property
    def squares(self) -> float:
        """The square of the size that a random direction gives the flux."""
        return max(self.received_squares, self.passed_squares, self.received**2)


def measures_of(books: Books) -> list[list[float]]:
    device = books.measures[0].device if books.measures else HOST
    return torch.stack([each.to(device) for each in books.measures]).tolist() if books.measures else []


def shares_of(
    entries: Sequence[FluxEntry], measures: list[list[float]], group: dist.ProcessGroup | None
) -> list[float]:
    """A gradient that all tensor-parallel ranks of `group` have alike counts once. Parts that differ add up."""
    if group is None:
        return [1.0] * len(entries)
    seen: collections.Counter[Hashable] = collections.Counter()
    keys = []
    for entry in entries:
        kind = entry.call.name, entry.side.name, entry.turn, entry.is_nested
        seen[kind] += 1
        keys.append((*kind, seen[kind]))
    everyones: list[Any] = [None] * group.size()
    dist.all_gather_object(everyones, dict(zip(keys, measures)), group)

    def is_shared(entry: FluxEntry, key: Hashable, own: list[float]) -> bool:
        if entry.call.role is Role.SHARD:
            return False
        return all(key in each and math.dist(each[key], own) <= _SAME * math.hypot(*own) for each in everyones)

    return [1 / group.size() if is_shared(*each) else 1.0 for each in zip(entries, keys, measures)]


class Sums:
    def __init__(self, entries: Sequence[FluxEntry], measures: list[list[float]], shares: Sequence[float]) -> None:
        # A Function's own defect is the same whoever shares it, and takes in what its own passes deliver.
        self._own: dict[tuple[Call, int], Flow] = collections.defaultdict(Flow)
        self._shared: dict[tuple[Call, int, bool], Flow] = collections.defaultdict(Flow)
        for (call, side, turn, is_nested), measure, share in zip(entries, measures, shares):
            self._own[call, turn].add(side, measure, 1.0)
            if side is not Side.DELIVERED and call.role is not Role.TRIED:
                self._shared[call, turn, is_nested].add(side, measure, share)

    def of_passes(self, turns: int) -> torch.Tensor:
        """By whether they are nested, by turn, and by `LOST` and the rest."""
        table = [[[0.0] * 8 for _ in range(turns)] for _ in range(2)]
        largest_cuts: dict[tuple[int, bool], float] = collections.defaultdict(float)
        for (call, turn, is_nested), flow in self._shared.items():
            row, defect = table[is_nested][min(turn, turns - 1)], flow.received - flow.passed
            if call.role is Role.JOINT:
                row[DOUBT] += call.uncertainty**2 * flow.squares + flow.underflow
                row[JOINT] += defect
                row[JOINT_SQUARES] += flow.squares
                continue
            row[LOST] -= defect
            row[CHOSEN] += defect * (call.role is Role.CHOSEN)
            row[LOSS] += flow.passed * (call.role is Role.LOSS)
            row[OWN_LOSS] += flow.passed * (call.role is Role.LOSS and not flow.is_shared)
            row[DOUBT] += flow.underflow
            if call.role in _EXCUSED:  # a chain of these would only repeat one flux
                largest_cuts[turn, is_nested] = max(largest_cuts[turn, is_nested], flow.squares)
            else:
                row[SQUARES] += flow.received_squares
        for (turn, is_nested), squares in largest_cuts.items():
            table[is_nested][min(turn, turns - 1)][SQUARES] += squares
        return torch.tensor(table, dtype=torch.float64, device=HOST)

    def of_calls(self, role: Role, names: Sequence[str]) -> torch.Tensor:
        """By name, and by `DEFECTS` and the rest."""
        rows = {name: [0.0] * 6 for name in names}
        for (call, _), flow in self._own.items():
            if call.role is role and math.isfinite(flow.received + flow.passed):
                doubt = call.uncertainty**2 * flow.squares + flow.underflow
                terms = (flow.received - flow.passed) ** 2, flow.squares, doubt, flow.received * flow.passed
                rows[call.name] = [a + b for a, b in zip(rows[call.name], (*terms, flow.received**2, 1))]
        return torch.tensor(list(rows.values()), dtype=torch.float64, device=HOST).view(len(names), 6)

    def of_joint_calls(self, names: Sequence[str], turns: int) -> torch.Tensor:
        """By name and turn: the flux received, the flux passed on, and the squares."""
        rows = {name: [[0.0] * 3 for _ in range(turns)] for name in names}
        for (call, turn, _), flow in self._shared.items():
            if call.role is Role.JOINT:
                row = rows[call.name][min(turn, turns - 1)]
                row[:] = row[0] + flow.received, row[1] + flow.passed, row[2] + flow.squares
        return torch.tensor(list(rows.values()), dtype=torch.float64, device=HOST).view(len(names), turns, 3)
