"""The fluxes that one rank has measured in a step. They stay on the device until it is judged."""

from __future__ import annotations

import dataclasses
import enum
from itertools import takewhile
from typing import NamedTuple

import torch

from .tangents import Origins, as_reals

_ELEMENTS_AT_ONCE = 2**20
_PARTS = 4  # whose sums tell a copy of a gradient from one that merely has the same flux
_FP16_GRAIN = 2.0**-25  # the rounding error of a gradient that is nearly too small for fp16
FLUX, SIZE, UNDERFLOW = range(3)  # what is measured; the parts' sums follow


class Role(enum.Enum):
    """Of a place where flux enters or leaves what torch's own operations carry."""

    LOSS = enum.auto()
    SHARD = enum.auto()  # a parameter of which each rank has its own
    WEIGHT = enum.auto()  # any other parameter of the model
    STRANGER = enum.auto()  # a parameter of another model
    INPUT = enum.auto()
    TRUSTED = enum.auto()  # torch's or the framework's own code, or a checkpoint that is judged as it recomputes
    JUDGED = enum.auto()  # must pass on what it receives
    TRIED = enum.auto()  # the same, in a run of the check's own
    JOINT = enum.auto()  # may be right only together with other ranks and other calls
    CHOSEN = enum.auto()  # changes the gradient on purpose
    UNJUDGED = enum.auto()


class Side(enum.Enum):
    RECEIVED = enum.auto()
    PASSED = enum.auto()
    DELIVERED = enum.auto()  # to a weight, by a backward pass of the call's own


@dataclasses.dataclass(eq=False)
class Call:
    name: str
    role: Role
    why_unjudged: str = ""
    uncertainty: float = 0.0  # of its tangents, as a share of them
    parameters: set[int] = dataclasses.field(default_factory=set)  # the ids of those that get a gradient from it
    leaves: set[int] = dataclasses.field(default_factory=set)  # the ids of those that its forward reads


class FluxEntry(NamedTuple):
    call: Call
    side: Side
    turn: int  # the number of backward passes before this one
    is_nested: bool  # in a pass that another has started


class Books:
    def __init__(self, compares_copies: bool) -> None:
        self._compares_copies = compares_copies
        self.entries: list[FluxEntry] = []
        self.measures: list[torch.Tensor] = []
        self.turn = 0
        self.passes: list[bool] = []  # for each that is running, from the outermost: whether it is booked
        self.nested_passes = self.operations = 0
        self.dtypes: set[torch.dtype] = set()
        self.origins: Origins = frozenset()  # of all roots
        self.reached: set[int] = set()  # the ids of the parameters that got a gradient
        self.gaps: set[str] = set()
        self.may_have_node_hooks = False  # the model has asked for a `grad_fn`, and a hook there cannot be measured
        self.fruitless: set[str] = set()  # the Functions whose forward communicates, and returns what it was given

    @property
    def is_open(self) -> bool:
        return bool(self.passes) and self.passes[-1]

    def measure(self, gradient: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
        flats = as_reals(gradient.to_dense()).flatten(), as_reals(tangent).to(gradient.device).flatten()
        count = max(_PARTS if self._compares_copies else 1, gradient.numel() // _ELEMENTS_AT_ONCE)
        rows = []
        for own_gradient, own_tangent in zip(*(each.tensor_split(count) for each in flats)):
            terms = own_gradient.float() * own_tangent.float()
            grain = _FP16_GRAIN * own_tangent.norm() if gradient.dtype is torch.float16 else terms.new_zeros(())
            rows.append(torch.stack([terms.sum(), terms.norm(), grain]))
        if count == 1:
            return rows[0]
        table = torch.stack(rows)
        parts = table[: _PARTS * self._compares_copies, FLUX]
        return torch.cat([table[:, :SIZE].sum(0), table[:, SIZE:].norm(dim=0), parts])

    def enter(self, call: Call, side: Side, measure: torch.Tensor) -> None:
        self.entries.append(FluxEntry(call, side, self.turn, len(self.passes) > 1))
        self.measures.append(measure)

    def end_turn(self) -> None:
        """A pass that trains only another model is struck out, since nothing says which ranks share that."""
        roles = {each.call.role for each in takewhile(lambda each: each.turn == self.turn, reversed(self.entries))}
        if Role.STRANGER in roles and roles.isdisjoint((Role.SHARD, Role.WEIGHT)):
            self.strike_turn()
        else:
            self.turn += 1

    def strike_turn(self) -> None:
        while self.entries and self.entries[-1].turn == self.turn:
            del self.entries[-1], self.measures[-1]
