"""Keep one wrapper on each seam that has handlers, and chain those in the seam's declared order."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Mapping, Sequence

from .edits import Edits
from .records import Field, drop_fields_of
from .seam import Handler, Original, Seam


def by_seam(handlers_by_id: Mapping[str, Iterable[Handler]]) -> dict[Seam, list[tuple[str, Handler]]]:
    """Each seam's handlers with their owners' ids, outermost first."""
    found: dict[Seam, list[tuple[str, Handler]]] = {}
    for owner_id, handlers in handlers_by_id.items():
        for handler in handlers:
            found.setdefault(handler.seam, []).append((owner_id, handler))
    for seam, entries in found.items():
        entries.sort(key=lambda entry: seam.position_of(entry[0]))
    return found


def _chained(handlers: Sequence[Handler], original: Original) -> Original:
    for handler in reversed(handlers):
        original = functools.partial(handler.function, original)
    return original


class _Chain:
    def __init__(self, seam: Seam) -> None:
        self._path, self._edits = seam.path, Edits()
        self._wrapper = self._edits.intercept(seam.owner(), seam.name, seam.aliased)
        self._handlers: Sequence[Handler] = ()

    def rebuild(self, handlers: Sequence[Handler]) -> None:
        if handlers == self._handlers:
            return
        self._handlers = handlers
        drop_fields_of(self._path)
        self._wrapper.call = _chained(handlers, self._wrapper.original)
        is_selective = any(handler.concerns for handler in handlers)
        self._wrapper.call_by_object = Field(self._path, self._for_object) if is_selective else None

    def remove(self) -> None:
        self._edits.undo()
        drop_fields_of(self._path)

    def _for_object(self, holder: Any) -> Original:
        concerned = [handler for handler in self._handlers if handler.concerns is None or handler.concerns(holder)]
        return _chained(concerned, self._wrapper.original)


class Chains:
    def __init__(self) -> None:
        self._chains: dict[Seam, _Chain] = {}

    def rebuild(self, handlers_by_id: Mapping[str, Iterable[Handler]]) -> None:
        """Afterwards exactly these handlers are in place, in an order that owes nothing to earlier calls."""
        wanted = by_seam(handlers_by_id)
        for seam in [seam for seam in self._chains if seam not in wanted]:
            self._chains.pop(seam).remove()
        for seam, entries in wanted.items():
            if seam not in self._chains:
                self._chains[seam] = _Chain(seam)
            self._chains[seam].rebuild([handler for _, handler in entries])
