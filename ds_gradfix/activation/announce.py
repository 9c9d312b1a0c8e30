"""Say what changed."""

from __future__ import annotations

from .. import log
from ..registry import Registry, State
from ..registry.registry import FAILED


class Announcer:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._said: list[str] = []

    def announce(self) -> None:
        """Log the lines that are new since the last call. Only rank 0 speaks."""
        lines = self._lines()
        if log.rank() == 0:
            for line in lines:
                if line not in self._said:
                    log.say(line)
        self._said = lines

    def _lines(self) -> list[str]:
        frameworks = self._registry.imported()
        patches = {patch.id: patch for framework in frameworks for patch in self._registry.patches(framework)}
        rows = self._registry.status(frameworks)
        applied = [patches[row.id] for row in rows if row.state is State.APPLIED]
        lines = ["applied: " + ", ".join(patch.id for patch in applied)] if applied else []
        lines += [f"{patch.id} changes results: {patch.changes_numbers}" for patch in applied if patch.changes_numbers]
        lines += [
            f"{row.id} is NOT applied ({row.state}: {row.reason}). The fault may remain: {patches[row.id].fault}"
            for row in rows
            if row.state in FAILED
        ]
        return lines
