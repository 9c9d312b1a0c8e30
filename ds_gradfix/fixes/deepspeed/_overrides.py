"""Show DeepSpeed an object with other attributes than it has."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from ...registry import Edits


class Overridden:
    """Stands for an object, with some attributes replaced."""

    def __init__(self, real: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextlib.contextmanager
def overriding(holder: Any, **attributes: Any) -> Iterator[None]:
    """Replace attributes of the object itself, for a while."""
    edits = Edits()
    for name, value in attributes.items():
        edits.set(holder, name, value)
    try:
        yield
    finally:
        edits.undo()
