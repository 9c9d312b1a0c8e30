"""An event is how shared handlers tell the patches what is happening, so that each need not wrap the same seam."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence, Tuple, TypeVar

from .records import Field, drop_fields_of
from .seam import Seam

Call = TypeVar("Call", bound=Callable[..., Any])


class Listener(NamedTuple):
    event: Event[Any]
    function: Callable[..., Any]
    needed: Callable[[], bool] | None  # these two are as in `Handler`
    concerns: Callable[[Any], bool] | None


class Event(Field[Tuple[Call, ...]]):
    """`event.of(holder)` gives the functions to call for an engine or an optimizer: those of the applied patches."""

    def __init__(self, signature: Call, seams: Sequence[Seam], order: Sequence[str]) -> None:
        super().__init__(f"{signature.__module__}:{signature.__name__}", self._functions_for)
        self.signature, self.seams, self.order = signature, seams, order
        self._listeners: Sequence[Listener] = ()

    def calls(
        self, function: Call, *, needed: Callable[[], bool] | None = None, concerns: Callable[[Any], bool] | None = None
    ) -> Listener:
        return Listener(self, function, needed, concerns)

    def change_to(self, listeners: Sequence[Listener]) -> None:
        if listeners != self._listeners:
            self._listeners = listeners
            drop_fields_of(self.owner_id)

    def _functions_for(self, holder: Any) -> tuple[Any, ...]:
        return tuple(each.function for each in self._listeners if each.concerns is None or each.concerns(holder))


def event(*seams: Seam, order: Sequence[str] = ()) -> Callable[[Call], Event[Call]]:
    """Declares an event by a function with its listeners' signature.

    It is told from the handlers of `seams`. `order` lists the ids of all who listen, if their order matters.
    """
    return lambda signature: Event(signature, seams, order)
