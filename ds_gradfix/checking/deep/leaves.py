"""Give each leaf a direction, and book the flux that arrives there."""

from __future__ import annotations

import functools
import zlib
from typing import Any, ContextManager, NamedTuple, Sequence

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...views.layout import Placed, Split
from ..hooks import Hooks
from .books import Books, Call, Role, Side
from .callers import is_plumbing
from .fused_sums import is_a_dummy
from .table import fresh_direction
from .tangents import Draw, as_reals, direction
from .torch_internals import hooks_on, version_of


class _Leaf(NamedTuple):
    draw: Draw
    first_hook: int
    last_hook: int


class _Arrival:
    """The gradient of one leaf, before and after the hooks that others have on it."""

    def __init__(self, key: int, call: Call, draw: Draw) -> None:
        self.key, self.call, self.draw = key, call, draw
        self.hooks_role = Role.TRUSTED
        self.before: tuple[torch.Tensor, int, torch.Tensor] | None = None  # the gradient, its version and its measure


class Leaves:
    """A pipeline's inputs are leaves too, so that each stage is right or wrong on its own."""

    def __init__(self, parameters: Sequence[Placed], books: Books, aside: ContextManager[None]) -> None:
        self._books, self._hooks = books, Hooks(aside)
        self._placed = {id(each.parameter): each for each in parameters}
        self._leaves, self._arrivals = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.open_calls: list[Call] = []  # the Functions that may be running a backward pass of their own

    def draw_for(self, tensor: torch.Tensor) -> Draw:
        leaf: _Leaf | None = self._leaves.get(tensor)
        if leaf is None:
            arrival = self._arrivals[tensor] = self._new_arrival(tensor)
            first = self._hooks.on_gradient(tensor, functools.partial(self._before_hooks, arrival))
            last = self._hooks.on_gradient(tensor, functools.partial(self._after_hooks, arrival))
            leaf = self._leaves[tensor] = _Leaf(arrival.draw, first.id, last.id)
            self._surround(tensor, leaf)
        return leaf.draw

    def _new_arrival(self, tensor: torch.Tensor) -> _Arrival:
        if (placed := self._placed.get(id(tensor))) is None:
            if isinstance(tensor, nn.Parameter):
                return _Arrival(id(tensor), Call("another model's weight", Role.STRANGER), direction(0, 1.0, tensor))
            return _Arrival(id(tensor), Call("an input", Role.INPUT), fresh_direction(tensor))
        is_a_shard = placed.split is Split.SHARDS  # any other may be a copy, which must move as its counterparts do
        seed = zlib.crc32(str((placed.identity.family, is_a_shard and placed.identity.part)).encode())
        call = Call(placed.name, Role.SHARD if is_a_shard else Role.WEIGHT)
        return _Arrival(id(tensor), call, direction(seed, 1.0, tensor))

    def surround_hooks(self) -> None:
        """Before a pass, since the script may have added some."""
        for tensor, leaf in list(self._leaves.items()):
            self._surround(tensor, leaf)

    def _surround(self, tensor: torch.Tensor, leaf: _Leaf) -> None:
        hooks = hooks_on(tensor)
        others = [key for key in hooks if key not in leaf[1:]]
        for key in (key for key in (*others, leaf.last_hook) if key in hooks):
            hooks[key] = hooks.pop(key)
        are_plumbing = all(is_plumbing(_module_of(hooks[key])) for key in others)
        self._arrivals[tensor].hooks_role = Role.TRUSTED if are_plumbing else Role.CHOSEN

    def _measure(self, arrival: _Arrival, gradient: torch.Tensor) -> torch.Tensor:
        gradient = as_reals(gradient.to_dense())
        return self._books.measure(gradient, arrival.draw(gradient.shape))

    def _before_hooks(self, arrival: _Arrival, gradient: torch.Tensor) -> None:
        books = self._books
        readers = [call for call in self.open_calls if arrival.key in call.leaves]
        is_real = arrival.key not in self._placed or not is_a_dummy(self._placed[arrival.key].parameter)
        if is_real and (books.is_open or readers):
            measure = self._measure(arrival, gradient)
            arrival.before = (gradient, version_of(gradient), measure) if books.is_open else None
            for call in readers:
                books.enter(call, Side.DELIVERED, measure)

    def _after_hooks(self, arrival: _Arrival, gradient: torch.Tensor) -> None:
        if arrival.before is None:
            return
        (original, version, measure), arrival.before, books = arrival.before, None, self._books
        if gradient is not original or version != version_of(gradient):
            hooks = Call(f"a hook on {arrival.call.name}", arrival.hooks_role)
            books.enter(hooks, Side.RECEIVED, measure)
            books.enter(hooks, Side.PASSED, measure := self._measure(arrival, gradient))
        self._book(arrival, measure)

    def book_past_autograd(self, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Returns its measure."""
        arrival = self._arrivals[weight]
        self._book(arrival, measure := self._measure(arrival, gradient))
        return measure

    def _book(self, arrival: _Arrival, measure: torch.Tensor) -> None:
        self._books.enter(arrival.call, Side.RECEIVED, measure)
        if arrival.key in self._placed:
            self._books.reached.add(arrival.key)

    def remove_hooks(self) -> None:
        self._hooks.remove()
        self._leaves.clear()


def _module_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))
