"""Find every place that holds a function: aliases, dispatch tables and default arguments."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterator

ABSENT: Any = object()
Test = Callable[[Any], bool]


class Attribute:
    """A name in a module's, class's or object's own namespace."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    def get(self) -> Any:
        return vars(self.owner).get(self.name, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class Item:
    def __init__(self, table: dict[Any, Any], key: Any) -> None:
        self.table, self.key = table, key

    def get(self) -> Any:
        return self.table.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            del self.table[self.key]
        else:
            self.table[self.key] = value


class Default:
    """The default value of a positional parameter."""

    def __init__(self, function: FunctionType, index: int) -> None:
        self.function, self.index = function, index

    def get(self) -> Any:
        return (self.function.__defaults__ or ())[self.index]

    def set(self, value: Any) -> None:
        defaults = list(self.function.__defaults__ or ())
        defaults[self.index] = value
        self.function.__defaults__ = tuple(defaults)


def holders(owner: Any, holds_target: Test) -> list[Any]:
    """For a method, search its class and the subclasses. For a function, search the loaded modules."""
    if isinstance(owner, type):
        return [place for kind in _family(owner) for place in _within(kind, holds_target)]
    if not isinstance(owner, ModuleType):
        return []
    package = owner.__name__.partition(".")[0]
    found: list[Any] = []
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType):
            continue
        # Reading `__dict__` the usual way would wake a lazily loaded module.
        namespace = list(object.__getattribute__(module, "__dict__").items())
        if name.partition(".")[0] != package:
            found += [Attribute(module, key) for key, value in namespace if holds_target(value)]
            continue
        found += _within(module, holds_target)
        for _, value in namespace:
            if issubclass(type(value), type) and value.__module__ == name:
                found += _within(value, holds_target)
    return found


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _family(child)


def _within(owner: Any, holds_target: Test) -> Iterator[Any]:
    for name, value in list(vars(owner).items()):
        if holds_target(value):
            yield Attribute(owner, name)
        elif issubclass(type(value), dict) and name != "__builtins__":
            yield from _entries(value, holds_target)
        elif type(value) is FunctionType:
            yield from (Default(value, i) for i, held in enumerate(value.__defaults__ or ()) if holds_target(held))
            yield from _entries(value.__kwdefaults__ or {}, holds_target)


def _entries(table: dict[Any, Any], holds_target: Test) -> list[Item]:
    return [Item(table, key) for key, held in list(dict.items(table)) if holds_target(held)]
