"""Edits that several patches rely on, made for the first of them and undone with the last."""

from __future__ import annotations

from typing import Callable

from ...registry import Edits


class SharedEdits:
    def __init__(self, install: Callable[[Edits], None]) -> None:
        self._install, self._edits, self._users = install, Edits(), 0

    def join(self, edits: Edits) -> None:
        self._users += 1
        edits.on_undo(self._leave)
        if self._users == 1:
            self._install(self._edits)

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._edits.undo()
