"""A speed patch does a function's work without calling it, so it must know all that the function does."""

from __future__ import annotations

from typing import Any, Callable

from ....registry import Handler, Seam, Unrecognised, shape


def expect_nothing_but(seam: Seam, names: str) -> None:
    """`names` are all the attributes and globals that the function may use, in any release."""
    if others := sorted(shape.names_in(seam.own_code()[-1].__code__) - set(names.split())):
        raise Unrecognised(f"{seam.name} uses {others[0]!r}")


def in_place_of(seam: Seam, function: Callable[..., Any], concerns: Callable[[Any], bool] | None = None) -> Handler:
    """It is left out if another package has wrapped the function, since that wrapper would no longer run."""
    return Handler(seam, function, needed=lambda: seam.beneath_outsiders() is None, concerns=concerns)
