"""A seam is an upstream function that patches handle. It is declared once, with the order of its handlers."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from .target import Target

Original = Callable[..., Any]  # the rest of the chain: the handlers further in, and then upstream's function


class Seam(Target):
    def __init__(
        self,
        path: str,
        order: tuple[str, ...] = (),
        *,
        optional: bool = False,
        aliased: bool = True,
        via: tuple[str, ...] = (),
    ) -> None:
        super().__init__(path)
        self.order = order  # the ids of all who handle it, outermost first; needed if there are several
        self.optional = optional  # only some releases have it; on the others its handlers are left out
        self.aliased = aliased  # if not, the search of the loaded modules for other names of it is spared
        self.via = tuple(map(Target, via))  # the framework's callers that a job needs, and that trainers replace


class Handler(NamedTuple):
    seam: Seam
    function: Callable[..., Any]  # called as function(original, *args, **kwargs) in place of the seam
    # Asked as the patch is applied: whether the installed release needs this handler.
    needed: Callable[[], bool] | None = None
    # For a method. Asked once about each object, whose calls then skip the handler at no cost if the answer is no.
    concerns: Callable[[Any], bool] | None = None
    # For a method that runs for every parameter. `function(original, holder)` is then called once for each object, and
    # returns what to call in its place, with the object's state at hand. That must not refer to the object.
    per_object: bool = False
