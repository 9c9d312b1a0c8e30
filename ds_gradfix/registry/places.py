"""Find every place that holds a function: aliases, dispatch tables and default arguments."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import AbstractSet, Any, Iterator, Union

ABSENT: Any = object()
Ids = AbstractSet[int]  # the `id` of each object that counts as the target
_VAST = ("torch", "transformers")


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


Place = Union[Attribute, Item, Default]


def is_own_use(place: Place, owner: Any, name: str) -> bool:
    """Whether the owner's package calls the function through this place. Elsewhere a wrapper may have saved it."""
    if not isinstance(place, Attribute):
        return True
    is_import = isinstance(place.owner, ModuleType) and isinstance(owner, ModuleType) and place.name == name
    return is_import and package_of(place.owner) == package_of(owner)


def package_of(owner: type | ModuleType) -> str:
    return (owner.__module__ if isinstance(owner, type) else owner.__name__).partition(".")[0]


def area_of(module: str) -> str:
    """Where a module's functions may be held in tables and defaults: in its package, or in its part of a vast one."""
    parts = module.split(".", 2)
    return ".".join(parts[: 1 + (parts[0] in _VAST)])


def holders(owner: Any, targets: Ids) -> list[Place]:
    """For a method, search its class and the subclasses. For a function, search the loaded modules."""
    if isinstance(owner, type):
        return [place for kind in _family(owner) for place in _within(kind, targets)]
    return _in_modules({area_of(owner.__name__)}, targets) if isinstance(owner, ModuleType) else []


def _in_modules(areas: AbstractSet[str], targets: Ids) -> list[Place]:
    """In these areas it looks into classes, tables and defaults too."""
    found: list[Place] = []
    prefixes = tuple(f"{area}." for area in areas if area not in _VAST)
    # Listing the items could start the collector, or another thread, and either may import a module.
    for name, module in sys.modules.copy().items():
        if not issubclass(type(module), ModuleType):
            continue
        # Reading `__dict__` the usual way would wake a lazily loaded module.
        namespace = object.__getattribute__(module, "__dict__")
        if not (name in areas or name.startswith(prefixes)):
            found += [Attribute(module, key) for key in _keys_holding(namespace, targets)]
            continue
        found += _within(module, targets)
        for value in list(namespace.values()):
            if issubclass(type(value), type) and value.__module__ == name:
                found += _within(value, targets)
    return found


class Search:
    """`holders`, for many functions in a row. One pass over the loaded modules finds all that are `expected`."""

    def __init__(self, expected: Ids = frozenset(), areas: AbstractSet[str] = frozenset()) -> None:
        self._expected, self._areas = expected, areas
        self._found: list[Place] | None = None

    def holders(self, owner: Any, targets: Ids) -> list[Place]:
        if not (isinstance(owner, ModuleType) and targets <= self._expected):
            return holders(owner, targets)
        if self._found is None:
            self._found = _in_modules(self._areas, self._expected)
        return [place for place in self._found if id(place.get()) in targets]


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _family(child)


def _within(owner: Any, targets: Ids) -> Iterator[Place]:
    for name, value in vars(owner).copy().items():
        if id(value) in targets:
            yield Attribute(owner, name)
        elif type(value) is FunctionType:
            if value.__defaults__ and not targets.isdisjoint(map(id, value.__defaults__)):
                yield from (Default(value, i) for i, held in enumerate(value.__defaults__) if id(held) in targets)
            if value.__kwdefaults__:
                yield from (Item(value.__kwdefaults__, key) for key in _keys_holding(value.__kwdefaults__, targets))
        elif issubclass(type(value), dict) and name != "__builtins__":
            yield from (Item(value, key) for key in _keys_holding(value, targets))


def _keys_holding(table: dict[Any, Any], targets: Ids) -> list[Any]:
    if targets.isdisjoint(map(id, dict.values(table))):  # thousands of namespaces end here, at C speed
        return []
    return [key for key in list(dict.keys(table)) if id(dict.get(table, key)) in targets]
