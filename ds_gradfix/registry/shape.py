"""Check that a target is the code that a patch was written for. Reads bytecode, so it needs no source files."""

from __future__ import annotations

import inspect
from types import CodeType, FunctionType
from typing import Any, Iterable, Iterator

from .edits import is_ours
from .patch import Conflict, Unrecognised


def layers(function: Any) -> Iterator[Any]:
    """The function and all that it wraps, outermost first, whether or not the wrappers say so."""
    waiting, seen = [function], set()
    while waiting:
        function = waiting.pop(0)
        function = getattr(function, "__func__", function)
        if id(function) in seen:
            continue
        seen.add(id(function))
        if not is_ours(function):
            yield function
        inner = getattr(function, "__wrapped__", None) or getattr(function, "func", None)
        if inner is not None:
            waiting.append(inner)
        elif isinstance(function, FunctionType):
            waiting += [held for held in _closed_over(function) if isinstance(held, FunctionType)]


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def home_of(function: Any) -> str:
    """The module that really defines it; `functools.wraps` makes `__module__` name the wrapped one's."""
    return str(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__)


def words(function: Any) -> set[str]:
    """The attributes, globals, variables, keywords and strings that the function and its wrappers use."""
    found: set[str] = set()
    for layer in layers(function):
        if hasattr(layer, "__code__") and not home_of(layer).startswith("ds_gradfix."):
            found.update(_words_in(layer.__code__))
    return found


def _words_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from constant.co_names + constant.co_varnames + constant.co_cellvars
        yield from _words_in(constant.co_consts)
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _words_in(item)


def parameters(function: Any) -> list[str]:
    """The parameter names of the outermost layer that spells any out."""
    for layer in layers(function):
        if isinstance(layer, FunctionType):
            code = layer.__code__
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            if names and not (code.co_flags & inspect.CO_VARARGS and len(names) == 1):
                return list(names)
    return []


def outsider(function: Any, package: str) -> str | None:
    """The module of the first layer that belongs neither to `package`, nor to torch's decorators, nor to us."""
    friends = (package, "torch", "contextlib", "ds_gradfix")
    return next((home for home in map(home_of, layers(function)) if home.partition(".")[0] not in friends), None)


def expect(
    owner: Any, name: str, *, uses: Iterable[str] = (), lacks: Iterable[str] = (), takes: Iterable[str] = ()
) -> Any:
    """Return `owner.name` if it has this shape. Otherwise raise `Unrecognised`, or `Conflict` if someone changed it."""
    label = f"{owner.__name__}.{name}"
    function = getattr(owner, name, None)
    if function is None:
        raise Unrecognised(f"{label} does not exist")
    used, taken = words(function), parameters(function)
    surprises = [
        *(f"does not use {word!r}" for word in uses if word not in used),
        *(f"uses {word!r}" for word in lacks if word in used),
        *(f"has no parameter {word!r}" for word in takes if word not in taken),
    ]
    if not surprises:
        return function
    package = (owner.__module__ if isinstance(owner, type) else owner.__name__).partition(".")[0]
    other = outsider(function, package)
    if other:
        raise Conflict(f"{other} has replaced {label} with code that {surprises[0]}")
    raise Unrecognised(f"{label} {surprises[0]}")
