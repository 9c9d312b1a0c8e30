"""Keep one wrapper on each seam that has handlers, and chain those in the seam's declared order."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Iterable, Mapping, Sequence, TypeVar

from .bypasses import bypass_of
from .edits import Edits, search_for
from .events import Listener
from .patch import Patch
from .places import Attribute, Place, Search
from .records import Field, drop_fields_of
from .seam import Handler, Original, Seam

Entry = TypeVar("Entry", Handler, Listener)


def declared_handlers(patches: Iterable[Patch]) -> dict[Seam, list[str]]:
    """For each seam, the ids of all who may handle it, outermost first."""
    found = in_order({part.id: part.handlers for patch in patches for part in patch.parts})
    return {seam: [owner_id for owner_id, _ in entries] for seam, entries in found.items()}


def in_order(entries_by_id: Mapping[str, Iterable[Entry]]) -> dict[Any, list[tuple[str, Entry]]]:
    """Each seam's handlers, or each event's listeners, with their owners' ids. Any that its order omits come last."""
    found: dict[Any, list[tuple[str, Entry]]] = {}
    for owner_id in sorted(entries_by_id):
        for entry in entries_by_id[owner_id]:
            found.setdefault(entry[0], []).append((owner_id, entry))
    return {place: _sorted_by(place.order, entries) for place, entries in found.items()}


def _sorted_by(order: Sequence[str], entries: list[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
    return sorted(entries, key=lambda entry: order.index(entry[0]) if entry[0] in order else len(order))


def _chained(handlers: Sequence[Handler], original: Original, holder: Any = None) -> Original:
    for handler in reversed(handlers):
        if holder is not None and handler.concerns is not None and not handler.concerns(holder):
            continue
        if not handler.per_object:
            original = functools.partial(handler.function, original)
        elif holder is not None:
            original = handler.function(original, holder)
    return original


class _Chain:
    def __init__(self, seam: Seam, search: Search) -> None:
        self._path, self._edits = seam.path, Edits()
        self._handlers: Sequence[Handler] = ()
        owner, inner = seam.owner(), seam.beneath_outsiders()
        self._wrappers = [self._edits.intercept(owner, seam.name, seam.aliased, search)]
        if inner is not None and (bypass := self._edits.intercept_bypasses(owner, seam.name, inner, search)):
            self._wrappers.append(bypass)

    def rebuild(self, handlers: Sequence[Handler]) -> None:
        if handlers == self._handlers:
            return
        self._handlers = handlers
        drop_fields_of(self._path)
        is_selective = any(handler.concerns or handler.per_object for handler in handlers)
        for wrapper in self._wrappers:
            wrapper.call = _chained(handlers, wrapper.original)
            choose = functools.partial(_chained, handlers, wrapper.original)
            wrapper.call_by_object = Field(self._path, choose) if is_selective else None

    @property
    def places(self) -> list[Place]:
        return self._wrappers[0].places

    def remove(self) -> None:
        self._edits.undo()
        drop_fields_of(self._path)


class Chains:
    def __init__(self) -> None:
        self._chains: dict[Seam, _Chain] = {}

    def rebuild(self, handlers_by_id: Mapping[str, Iterable[Handler]]) -> None:
        """Afterwards exactly these handlers are in place, in an order that owes nothing to earlier calls."""
        wanted = in_order(handlers_by_id)
        for seam in [seam for seam in self._chains if seam not in wanted]:
            self._chains.pop(seam).remove()
        new = [seam for seam in wanted if seam not in self._chains and isinstance(seam.owner(), ModuleType)]
        held = [each for seam in new for each in (Attribute(seam.owner(), seam.name).get(), seam.beneath_outsiders())]
        search = search_for(filter(callable, held), (seam.owner() for seam in new))
        for seam, entries in wanted.items():
            if seam not in self._chains:
                self._chains[seam] = _Chain(seam, search)
            self._chains[seam].rebuild([handler for _, handler in entries])

    def bypasses(self, objects: Sequence[Any]) -> dict[Seam, str]:
        """For each seam whose handlers calls no longer reach, why."""
        return {seam: why for seam, chain in self._chains.items() if (why := bypass_of(seam, chain.places, objects))}
