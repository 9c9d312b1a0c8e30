"""Check that a function is the code that a patch was written for. Reads bytecode, so it needs no source files."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any, Iterable, Iterator

from .interceptor import is_ours
from .places import package_of
from .states import Conflict, Unrecognised

_CO_VARARGS = 0x04  # importing `inspect` for this would double the time of `import ds_gradfix`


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
            waiting += [held for held in closed_over(function) if isinstance(held, FunctionType)]


def closed_over(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def home_of(function: Any) -> str:
    """The module that really defines it; `functools.wraps` makes `__module__` name the wrapped one's."""
    return str(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__)


def is_from(function: Any, *packages: str) -> bool:
    return home_of(function).partition(".")[0] in packages


def outsider(function: Any, package: str) -> str | None:
    """The module of the first layer that belongs neither to `package`, nor to torch's decorators, nor to us."""
    friends = (package, "torch", "contextlib", "functools", "ds_gradfix")
    return next((home_of(layer) for layer in layers(function) if not is_from(layer, *friends)), None)


def own_layers(owner: Any, name: str) -> list[FunctionType]:
    """The layers of `owner.name` that the owner's package wrote. What others put around them is no evidence."""
    function = getattr(owner, name, None)
    if function is None:
        raise Unrecognised(f"{owner.__name__}.{name} does not exist")
    package = package_of(owner)
    found = [layer for layer in layers(function) if type(layer) is FunctionType]
    if not any(is_from(layer, package) for layer in found):
        found = [inner for layer in found for saved in _saved_by(layer, owner, name) for inner in layers(saved)]
    own = [layer for layer in found if type(layer) is FunctionType and is_from(layer, package)]
    if not own:
        raise Conflict(f"{outsider(function, package) or home_of(function)} has replaced {owner.__name__}.{name}")
    return own


def _saved_by(wrapper: FunctionType, owner: Any, name: str) -> list[FunctionType]:
    """A wrapper without a closure keeps the function in a global, a default or an attribute of the owner."""
    held = [scope.get(word) for word in wrapper.__code__.co_names for scope in (wrapper.__globals__, vars(owner))]
    held += [*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values()]
    return [value for value in held if type(value) is FunctionType and name.endswith(value.__name__)]


def words_of(functions: Iterable[FunctionType]) -> set[str]:
    """The attributes, globals, variables, keywords and strings that the functions use."""
    return {word for function in functions for word in _words_in(function.__code__)}


def names_in(code: CodeType) -> set[str]:
    """Its attributes and globals alone."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _words_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from constant.co_names + constant.co_varnames + constant.co_cellvars
        yield from _words_in(constant.co_consts)
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _words_in(item)


def parameters_of(functions: Iterable[FunctionType]) -> list[str]:
    """The parameter names of the first function that spells any out."""
    for function in functions:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if names and not (code.co_flags & _CO_VARARGS and len(names) == 1):
            return list(names)
    return []


def expect(
    owner: Any, name: str, *, uses: Iterable[str] = (), lacks: Iterable[str] = (), takes: Iterable[str] = ()
) -> None:
    """Unless `owner.name` has this shape, raise `Unrecognised`, or `Conflict` if it was replaced."""
    own = own_layers(owner, name)
    used, taken = words_of(own), parameters_of(own)
    surprises = [
        *(f"does not use {word!r}" for word in uses if word not in used),
        *(f"uses {word!r}" for word in lacks if word in used),
        *(f"has no parameter {word!r}" for word in takes if word not in taken),
    ]
    if surprises:
        raise Unrecognised(f"{owner.__name__}.{name} {surprises[0]}")
