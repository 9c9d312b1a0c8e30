"""Find and replace the items that lie, at any depth, in the containers that models pass around."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import MutableMapping
from types import SimpleNamespace
from typing import Any, Callable, TypeVar

Item = TypeVar("Item")


def replaced(value: Any, kind: type[Item], change: Callable[[Item], Any], seen: dict[int, Any] | None = None) -> Any:
    """`value` with each `kind` in it changed. A container in which nothing changes stays the same object.

    With `seen`, an object that occurs several times is changed once, and a container may hold itself.
    """
    if seen is not None:
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = value
    if isinstance(value, kind):
        result = change(value)
    else:
        items = [(key, item, replaced(item, kind, change, seen)) for key, item in _items(value)]
        changes = {key: new for key, old, new in items if new is not old}
        result = _changed(value, changes) if changes else value
    if seen is not None:
        seen[id(value)] = result
    return result


def found_in(value: Any, kind: type[Item]) -> list[Item]:
    if isinstance(value, kind):
        return [value]
    return [found for _, item in _items(value) for found in found_in(item, kind)]


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, MutableMapping):
        return list(value.items())
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if isinstance(value, SimpleNamespace) else []


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    container = copy.copy(container)
    for key, item in changes.items():
        if isinstance(container, (list, MutableMapping)):
            container[key] = item
        else:
            object.__setattr__(container, key, item)  # a dataclass may be frozen
    return container
