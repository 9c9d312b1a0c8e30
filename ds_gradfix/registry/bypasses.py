"""Notice that somebody's function has taken the place of one that a patch needs, and does not lead on to it."""

from __future__ import annotations

import functools
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator, Sequence

from . import shape
from .interceptor import is_ours, name_wrapped_by
from .places import ABSENT, Attribute, Place, package_of
from .seam import Seam
from .target import Target

_MOST_VISITS = 500


def bypass_of(seam: Seam, places: Iterable[Place], objects: Sequence[Any]) -> str:
    """What keeps calls from the seam's wrapper, which was put in `places`, or nothing."""
    for target in (seam, *(each for each in seam.via if each.exists())):
        held = [place.get() for place in (places if target is seam else [Attribute(target.owner(), target.name)])]
        for function, holder in (*((each, None) for each in held), *_methods_of(objects, target)):
            if module := _stranger(function, target, holder, seam):
                replaced = f"{module} has replaced {target.owner().__name__}.{target.name}"
                return replaced if target is seam else f"{replaced}, which no longer calls {seam.name}"
    return ""


def _stranger(function: Any, target: Target, holder: Any, seam: Seam) -> str | None:
    """The module of `function`, if that stands in for `target` and holds no way on to the seam's wrapper."""
    package = package_of(target.owner())
    if function is ABSENT or is_ours(function) or (module := shape.outsider(function, package)) is None:
        return None

    def is_the_way_on(each: Any) -> bool:
        if type(each) is not FunctionType:
            return False
        is_the_caller = target is not seam and shape.is_from(each, package) and each.__name__ == target.name
        calls_super = {"super", target.name} <= set(each.__code__.co_names)
        return is_the_caller or calls_super or name_wrapped_by(each) == seam.name

    return None if _leads_to(function, is_the_way_on, package, (target.owner(), holder)) else module


def _methods_of(objects: Iterable[Any], target: Target) -> Iterator[tuple[Any, Any]]:
    """What each object calls for this method, with the object: its own attribute, or a subclass's."""
    owner = target.owner()
    for each in objects:
        if isinstance(owner, type) and isinstance(each, owner):
            spaces = map(vars, (each, *type(each).__mro__))
            yield next((space[target.name] for space in spaces if target.name in space), ABSENT), each


def _leads_to(function: Any, is_goal: Callable[[Any], bool], package: str, scopes: Sequence[Any]) -> bool:
    waiting = [function]
    seen: dict[int, Any] = {}  # holds them, so that no `id` is used again
    while waiting and len(seen) < _MOST_VISITS:
        each = waiting.pop(0)
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if is_goal(each):
            return True
        waiting += _held_by(each, package, scopes)
    return bool(waiting)  # too much to look through, which is no evidence


def _held_by(value: Any, package: str, scopes: Sequence[Any]) -> list[Any]:
    """Where a wrapper can keep the function that it wraps."""
    if type(value) is FunctionType:
        if is_ours(value):
            return []
        held = [*shape.closed_over(value), *vars(value).values()]
        if shape.is_from(value, package, "torch"):  # a decorator at most; its names would lead all over the library
            return held
        words = shape.words_of([value])
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        held += [value.__globals__[word] for word in words & value.__globals__.keys()]
        spaces = [getattr(each, "__dict__", {}) for each in (*held, *scopes)]
        named = [space[word] for space in spaces for word in words & space.keys()]
        return [each for each in (*held, *named) if not isinstance(each, (ModuleType, type))]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (dict, list, tuple)):
        return [each for each in (value.values() if isinstance(value, dict) else value) if callable(each)]
    if hasattr(type(value), "__func__"):
        return [value.__func__, *_callables_in(getattr(value, "__self__", None))]
    return [getattr(value, "__wrapped__", None), *_callables_in(value)] if callable(value) else []


def _callables_in(value: Any) -> list[Any]:
    return [each for each in getattr(value, "__dict__", {}).values() if type(each) is not type and callable(each)]
