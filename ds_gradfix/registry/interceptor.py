"""The function that ds_gradfix puts in another's place."""

from __future__ import annotations

import functools
import weakref
from types import FunctionType
from typing import Any, Callable

from .places import ABSENT, Place
from .records import ATTRIBUTE, Field

Function = Callable[..., Any]


class Interceptor:
    """`function` sends each call to `call`. Once retired it only passes calls on, for those who kept or wrapped it."""

    def __init__(self, owner: Any, name: str, beneath: Any) -> None:
        self.name = name
        self.places: list[Place] = []  # through which the framework itself calls it
        self.beneath = beneath  # as the owner's namespace held it
        if beneath is not ABSENT:
            self.original: Function = _function_in(beneath)
        else:
            self.original = _inherited(owner, name) if isinstance(owner, type) else getattr(owner, name)
        self.call = self.original
        self.call_by_object: Field[Function] | None = None  # if set, the first argument's record says what to call
        self.retired = False
        self.function = _dispatcher(self)
        _wrappers[self.function] = weakref.ref(self)

    def retire(self) -> None:
        self.call, self.call_by_object, self.retired = self.original, None, True
        _retired.add(self.function)


_wrappers: weakref.WeakKeyDictionary[Any, weakref.ref[Interceptor]] = weakref.WeakKeyDictionary()
_retired: weakref.WeakSet[Function] = weakref.WeakSet()


def _dispatcher(wrapper: Interceptor) -> Function:
    @functools.wraps(wrapper.original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        field = wrapper.call_by_object
        if field is None or not args:
            return wrapper.call(*args, **kwargs)
        try:  # `field.of`, without the cost of a call
            call = args[0].__dict__[ATTRIBUTE][field]
        except KeyError:
            call = None
        return (call or field.of(args[0]))(*args, **kwargs)

    return patched


def _inherited(kind: type, name: str) -> Function:
    """Looks the method up at each call, so that later changes to the base class are seen."""

    @functools.wraps(getattr(kind, name))
    def call_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, self), name)(*args, **kwargs)  # type: ignore[arg-type]

    return call_base


def _function_in(value: Any) -> Any:
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def _wrapper_of(value: Any) -> Interceptor | None:
    function = _function_in(value)
    reference = _wrappers.get(function) if type(function) is FunctionType else None
    return reference() if reference else None


def is_ours(function: Any) -> bool:
    return _wrapper_of(function) is not None


def name_wrapped_by(function: Any) -> str | None:
    wrapper = _wrapper_of(function)
    return None if wrapper is None else wrapper.name


def without_retired_wrappers(value: Any) -> Any:
    while (wrapper := _wrapper_of(value)) is not None and wrapper.retired:
        value = wrapper.beneath
    return value


def retired_wrappers_of(value: Any) -> list[Function]:
    return [function for function in list(_retired) if without_retired_wrappers(function) is value]
