"""Hold a patch's functions to what they will be given. mypy sees neither lazy names nor upstream's signatures."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterator

from ds_gradfix.registry import Conflict, Framework, Handler, Patch
from ds_gradfix.registry.lazy import loaded
from ds_gradfix.registry.releases import why_unaffected


def _argument_counts(function: Callable[..., Any]) -> list[int]:
    """The fewest and the most that a call can give by position. Nothing is known if it takes any number."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return []
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [sum(each.default is each.empty for each in positional), len(positional)]


def _counts_for(handler: Handler) -> list[int]:
    if handler.per_object:
        return [2]
    if not (handler.seam.exists() and (handler.needed is None or handler.needed())):
        return []
    try:
        return [1 + count for count in _argument_counts(handler.seam.own_code()[-1])]
    except Conflict:  # it is written in C++
        return []


def mismatches(framework: Framework, patch: Patch) -> Iterator[str]:
    """Against the installed release, if that needs the patch. Raises for a lazy name that does not exist."""
    is_needed = not why_unaffected(framework, patch)
    handlers = [handler for part in patch.parts for handler in part.handlers]
    calls = [(each.function, _counts_for(each) if is_needed else []) for each in handlers]
    calls += [(each.function, _argument_counts(each.event.signature)) for each in patch.listeners]
    for function, counts in calls:
        signature = inspect.signature(loaded(function))
        for count in counts:
            try:
                signature.bind(*[None] * count)
            except TypeError as error:
                yield f"{loaded(function)} cannot be called with {count} arguments: {error}"
