"""Which tensor has which tangent."""

from __future__ import annotations

import copy
import dataclasses
import math
import zlib
from typing import Callable, Iterable, Sequence

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .tangents import NO_ORIGINS, Draw, Geometry, Origins, Reading, Tangent, TangentOrigin, direction, is_dense
from .torch_internals import base_of, version_of

HIDDEN = TangentOrigin(False, "code that torch cannot look into")
_NOT_DENSE = TangentOrigin(False, "a sparse or nested tensor")
ROUNDED = TangentOrigin(True, "a rounding")
UNWRITTEN = TangentOrigin(False, "memory that a kernel may have filled")


def are_followed(origins: Origins) -> bool:
    return all(origin.is_followed for origin in origins)


def origins_of(tangents: Iterable[Tangent | None]) -> Origins:
    return NO_ORIGINS.union(*(each.origins for each in tangents if each is not None))


def collective_behind(origins: Origins) -> str:
    return min((origin.name for origin in origins if origin.is_followed), default="")


def fresh_direction(tensor: torch.Tensor) -> Draw:
    """For an activation whose true tangent is not known. Any will do, if all ranks that hold the tensor take the same.

    It is as large as the tangent that a layer's weights give the layer's output.
    """
    seed = zlib.crc32(str(tuple(tensor.shape)).encode())
    return direction(seed, math.sqrt(tensor.shape[-1]) if tensor.dim() else 1.0, tensor)


@dataclasses.dataclass
class Inside:
    """What the forward of one custom Function has been seen to do."""

    given: set[int]  # the ids of its arguments' bases
    tangents: WeakIdKeyDictionary = dataclasses.field(default_factory=WeakIdKeyDictionary)
    leaves: set[int] = dataclasses.field(default_factory=set)  # the ids of those that it reads
    is_opaque: bool = False  # values have left torch's sight
    has_effects: bool = False  # on more than its results, so it cannot be run again
    rounded: WeakIdKeyDictionary = dataclasses.field(default_factory=WeakIdKeyDictionary)  # tensors of integers
    selects: bool = False


class TangentTable:
    """`draw_for` gives the direction of a leaf that needs a gradient."""

    def __init__(self, draw_for: Callable[[torch.Tensor], Draw]) -> None:
        self._draw_for = draw_for
        self._tangents = WeakIdKeyDictionary()
        self._severed = WeakIdKeyDictionary()  # views whose gradient does not reach their base
        self._set_aside = WeakIdKeyDictionary()
        self.inside: Inside | None = None
        self.round = 0  # counts the recomputations

    def clear(self) -> None:
        self._tangents.clear()
        self._set_aside.clear()
        if self.inside is not None:
            self.inside.tangents.clear()

    def find(self, tensor: torch.Tensor) -> Tangent | None:
        """None for a constant. Inside a Function nothing is taken for one until it has been seen to be made."""
        if self.inside is None:
            return self._find_outside(tensor)
        base = base_of(tensor)
        found: Tangent | None = self.inside.tangents.get(base)
        if found is not None and not (found.is_leaf and isinstance(base, nn.Parameter)):  # ZeRO-3 moves those
            return found
        found = self._find_outside(base)
        if found is not None and id(base) not in self.inside.given:
            self.inside.has_effects = True
            self.inside.is_opaque |= not found.is_leaf
        if found is not None and found.is_leaf:
            self.inside.leaves.add(id(base))
        return found or Tangent(base, NO_ORIGINS if isinstance(base, nn.Parameter) else frozenset([HIDDEN]))

    def _find_outside(self, tensor: torch.Tensor) -> Tangent | None:
        base = base_of(tensor)
        if not is_dense(tensor):
            return Tangent(base, frozenset([_NOT_DENSE])) if tensor.requires_grad else None
        if tensor is not base and tensor.requires_grad and self.is_severed(tensor):
            return Tangent(base)
        if base.requires_grad and base.grad_fn is None:
            leaf = Tangent(base, draw=self._draw_for(base))
            leaf.is_leaf = True
            return leaf
        found: Tangent | None = self._tangents.get(base)
        if not tensor.requires_grad:  # it has a tangent only from a collective, and until something else writes it
            return found if found is not None and found.version == version_of(base) else None
        if found is None:
            return Tangent(base, frozenset([TangentOrigin(False, type(base.grad_fn or tensor.grad_fn).__name__)]))
        return found

    def is_severed(self, view: torch.Tensor) -> bool:
        """True of one that was taken under `no_grad`, or made a leaf."""
        return view.grad_fn is None or (bool(self._severed) and view in self._severed)

    def sever(self, view: torch.Tensor) -> None:
        self._severed[view] = True

    def forget(self, tensor: torch.Tensor) -> None:
        self._tangents.pop(base_of(tensor), None)

    def put(self, tensor: torch.Tensor, values: torch.Tensor | None, origins: Origins) -> None:
        """`origins` are those of all that the tensor's base now holds."""
        base = base_of(tensor)
        table = self._tangents if self.inside is None else self.inside.tangents
        tangent = table.get(base)
        if self.inside is not None and (tangent is None or tangent.is_leaf) and isinstance(base, nn.Parameter):
            self.inside.has_effects = True
        if (base.requires_grad and base.grad_fn is None) or (tangent is not None and tangent.is_leaf):
            return
        if tangent is None:
            tangent = table[base] = Tangent(base)
        tangent.write(tensor, values)
        tangent.origins, tangent.version, tangent.round = origins, version_of(base), self.round
        if self.inside is not None:
            tangent.seal = tangent.sum_of(tensor)

    def put_fresh(self, tensor: torch.Tensor, origins: Origins) -> None:
        base = base_of(tensor)
        if not (base.requires_grad and base.grad_fn is None):
            self._tangents[base] = tangent = Tangent(base, origins, fresh_direction(base))
            tangent.round = self.round

    def set_aside(self, tensor: torch.Tensor) -> None:
        """Before its `.data` is replaced. A pipeline frees an output that it has sent, and keeps its graph."""
        if tensor.grad_fn is not None and self.inside is None and tensor not in self._set_aside:
            self._set_aside[tensor] = self.of_root(tensor)

    def take_back(self, tensor: torch.Tensor) -> None:
        """After that, if it has values again, which may be laid out in another way."""
        reading, origins = self._set_aside.get(tensor, (None, None))
        is_whole = reading is not None and reading.part.shape == Geometry.of(tensor).shape and all(tensor.stride())
        if is_whole and tensor is base_of(tensor):
            del self._set_aside[tensor]
            self.forget(tensor)
            self.put(tensor, None if reading.is_zero else reading.values().clone(), origins)

    def of_root(self, tensor: torch.Tensor) -> tuple[Reading, Origins]:
        found = self._set_aside.get(tensor)
        tangent = None if found else self.find(tensor) or Tangent(tensor)
        return found if tangent is None else (tangent.hold(tensor), tangent.origins)

    def enter(self, arguments: Sequence[torch.Tensor]) -> Inside:
        """A Function's forward has tangents of its own, since nothing that it keeps for later has a graph."""
        inside = Inside({id(base_of(each)) for each in arguments})
        for argument in filter(is_dense, arguments):
            found = self._find_outside(argument)
            own = inside.tangents[base_of(argument)] = copy.copy(found) if found else Tangent(base_of(argument))
            own.origins, own.is_shared = NO_ORIGINS, True
            if not (own.is_leaf or isinstance(argument, nn.Parameter)):
                own.seal = own.sum_of(argument)
        self.inside = inside
        return inside

    def share(self, alias: torch.Tensor, tangent: Tangent) -> None:
        """For another name of the same memory. Inside a Function, `detach` and `.data` give those, and stop nothing."""
        if self.inside is not None:
            self.inside.tangents[alias] = tangent
        else:
            tangent.is_shared = True
            self._tangents[alias] = own = copy.copy(tangent)
            own.is_leaf = False

    def check_seal(self, tensor: torch.Tensor, tangent: Tangent) -> None:
        """A kernel may have written the tensor behind torch's back."""
        if tangent.seal is not None and not torch.equal(tangent.seal, tangent.sum_of(tensor)):
            tangent.origins |= {HIDDEN}
