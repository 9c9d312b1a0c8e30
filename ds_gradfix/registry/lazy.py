"""Name a handler whose module needs torch or a framework, so that its patch can be listed without them."""

from __future__ import annotations

import importlib
from typing import Any, Callable, NamedTuple


class LazyFunction(NamedTuple):
    module: str
    name: str


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> LazyFunction:
        return LazyFunction(self.__name, name)


def lazy_module(name: str) -> Any:
    """Stands for the module's functions. It is imported when a patch that names one of them is found to be needed."""
    return _LazyModule(name)


def loaded(function: Callable[..., Any] | LazyFunction) -> Callable[..., Any]:
    if isinstance(function, LazyFunction):
        return getattr(importlib.import_module(function.module), function.name)
    return function
