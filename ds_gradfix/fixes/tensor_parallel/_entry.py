"""Where tensors that all ranks hold enter a shard, or one of its layers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any, Callable

import torch
from torch import nn

from ._collectives import ReduceInBackward, needs_gradient

_uncompiled = getattr(torch, "_disable_dynamo", lambda function: function)


class Entry:
    """Becomes `module.forward`, and reduces the gradients of its inputs over the ranks.

    Not a hook, because peft and others call `forward` directly; not a closure, because shards are copied and pickled.
    """

    def __init__(self, module: nn.Module, divisor: int, first: Callable[[nn.Module], None] | None = None) -> None:
        self.module, self.divisor, self.first = module, divisor, first
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        """How transformers finds the model's signature."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = self._enter(args, kwargs)
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)  # the compiler takes a bound one for this object

    @_uncompiled  # traced, it would not see that a parameter has its hook, and would add another
    def _enter(self, args: Any, kwargs: Any) -> Any:
        if self.first is not None:
            self.first(self.module)
        return self._entered((args, kwargs), {})

    def _entered(self, value: Any, seen: dict[int, Any]) -> Any:
        """`value` with its tensors replaced. A container that holds none stays the same object."""
        if id(value) not in seen:
            seen[id(value)] = value
            if needs_gradient(value):
                seen[id(value)] = ReduceInBackward.apply(value, self.divisor)
            else:
                items = [(key, item, self._entered(item, seen)) for key, item in _items(value)]
                if changes := {key: new for key, old, new in items if new is not old}:
                    seen[id(value)] = _changed(value, changes)
        return seen[id(value)]


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, MutableMapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    container = copy.copy(container)
    for key, item in changes.items():
        if isinstance(container, (list, MutableMapping)):
            container[key] = item
        else:
            object.__setattr__(container, key, item)  # the dataclass may be frozen
    return container
