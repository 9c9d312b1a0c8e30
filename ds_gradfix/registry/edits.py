"""The changes that one patch makes, recorded so that they can be undone."""

from __future__ import annotations

import functools
import weakref
from types import FunctionType
from typing import Any, Callable

from .patch import Unrecognised
from .places import ABSENT, Attribute, Item, holders

Handler = Callable[..., Any]  # called as handler(original, *args, **kwargs)


class _Layer:
    """One of our wrappers. Once undone it only passes calls on, for those who kept or wrapped it."""

    def __init__(self, beneath: Any) -> None:
        self.beneath = beneath
        self.active = True


_layers: weakref.WeakKeyDictionary[Any, _Layer] = weakref.WeakKeyDictionary()


def _function_in(value: Any) -> Any:
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def _layer_of(value: Any) -> _Layer | None:
    function = _function_in(value)
    return _layers.get(function) if type(function) is FunctionType else None


def is_ours(function: Any) -> bool:
    return _layer_of(function) is not None


def _without_undone_layers(value: Any) -> Any:
    while (layer := _layer_of(value)) is not None and not layer.active:
        value = layer.beneath
    return value


def _inherited(kind: type, name: str) -> Callable[..., Any]:
    """Looks the method up at each call, so that later changes to the base class are seen."""

    @functools.wraps(getattr(kind, name))
    def call_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, self), name)(*args, **kwargs)  # type: ignore[arg-type]

    return call_base


class Edits:
    """Handed to a patch's `install`. If that raises, everything done through this object is rolled back."""

    def __init__(self, applied: Callable[[], list[str]] = list) -> None:
        self.applied = applied  # gives the ids of the framework's patches that are in place at the time of the call
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, handler: Handler) -> None:
        """Send calls of `owner.name` to `handler(original, *args, **kwargs)`, in every place that holds it."""
        if not callable(getattr(owner, name, None)):
            raise Unrecognised(f"{getattr(owner, '__name__', owner)} has no function {name}")
        home = Attribute(owner, name)
        held = _without_undone_layers(home.get())
        if held is ABSENT:
            original = _inherited(owner, name) if isinstance(owner, type) else getattr(owner, name)
        else:
            original = _function_in(held)
        layer = _Layer(held)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs) if layer.active else original(*args, **kwargs)

        _layers[patched] = layer
        self.on_undo(functools.partial(setattr, layer, "active", False))

        # A table that was copied while an earlier layer was on still holds that layer.
        targets = {id(held), *(id(old) for old in list(_layers) if _without_undone_layers(old) is held)}
        replacement = patched if held is ABSENT or held is original else type(held)(patched)
        for place in [home, *([] if held is ABSENT else holders(owner, targets))]:
            self._put(place, replacement)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Add or replace one attribute, and nothing that aliases it."""
        self._put(Attribute(owner, name), value)

    def set_item(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        self._put(Item(table, key), value)

    def on_undo(self, callback: Callable[[], None]) -> None:
        self._undo.append(callback)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _put(self, place: Any, value: Any) -> None:
        before = place.get()
        if before is value:
            return
        place.set(value)
        ours = place.get()  # a class stores `__new__` wrapped

        def restore() -> None:
            if place.get() is ours:
                place.set(_without_undone_layers(before))

        self.on_undo(restore)
