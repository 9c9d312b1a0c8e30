"""Changes to other packages' objects, recorded so that they can be undone."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable

from .interceptor import Interceptor, retired_wrappers_of, without_retired_wrappers
from .places import ABSENT, Attribute, Place, Search, area_of, is_own_use
from .states import Unrecognised


def _ids_of(function: Any) -> set[int]:
    """A table that was copied while an earlier wrapper was on still holds that wrapper."""
    return {id(function), *map(id, retired_wrappers_of(function))}


def search_for(functions: Iterable[Any], modules: Iterable[Any]) -> Search:
    """For the functions that are about to be intercepted in these modules."""
    expected = {key for function in functions for key in _ids_of(without_retired_wrappers(function))}
    return Search(expected, {area_of(module.__name__) for module in modules})


class Edits:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """Send calls of `owner.name` to `handler(original, *args, **kwargs)`. For observers: a patch uses a seam."""
        wrapper = self.intercept(owner, name)
        wrapper.call = functools.partial(handler, wrapper.original)

    def intercept(self, owner: Any, name: str, aliased: bool = True, search: Search | None = None) -> Interceptor:
        """Put a new wrapper in the place of `owner.name` and, if `aliased`, in every other place that holds it."""
        if not callable(getattr(owner, name, None)):
            raise Unrecognised(f"{getattr(owner, '__name__', owner)} has no function {name}")
        home = Attribute(owner, name)
        held = without_retired_wrappers(home.get())
        aliases = (search or Search()).holders(owner, _ids_of(held)) if aliased and held is not ABSENT else []
        wrapper = self._put_wrapper(Interceptor(owner, name, held), [home, *aliases])
        wrapper.places = [home, *(place for place in aliases if is_own_use(place, owner, name))]
        return wrapper

    def intercept_bypasses(self, owner: Any, name: str, inner: Any, search: Search) -> Interceptor | None:
        """Somebody has wrapped `owner.name`, but the package's own tables and imports still hold the `inner` one."""
        places = [place for place in search.holders(owner, _ids_of(inner)) if is_own_use(place, owner, name)]
        return self._put_wrapper(Interceptor(owner, name, inner), places) if places else None

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Add or replace one attribute, and nothing that aliases it."""
        self._put(Attribute(owner, name), value)

    def on_undo(self, callback: Callable[[], None]) -> None:
        self._undo.append(callback)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _put_wrapper(self, wrapper: Interceptor, places: list[Place]) -> Interceptor:
        held = wrapper.beneath
        self.on_undo(wrapper.retire)
        is_plain = held is ABSENT or held is wrapper.original
        replacement = wrapper.function if is_plain else type(held)(wrapper.function)
        for place in places:
            self._put(place, replacement)
        return wrapper

    def _put(self, place: Place, value: Any) -> None:
        before = place.get()
        if before is value:
            return
        place.set(value)
        ours = place.get()  # a class stores `__new__` wrapped

        def restore() -> None:
            if place.get() is ours:
                place.set(without_retired_wrappers(before))

        self.on_undo(restore)
