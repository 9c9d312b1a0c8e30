"""Say what changed."""

from __future__ import annotations

from typing import Any, Mapping

from .. import log
from ..errors import SettingsError
from ..fixes import DEEPSPEED
from ..registry import Patch, Registry, State
from ..registry.registry import FAILED


def _that_can_matter(patches: list[Patch], config: Mapping[str, Any] | None) -> list[Patch]:
    """Leave out the faults that this config rules out, so that the lines that remain get read."""
    from ..registry.releases import installed_version
    from .facts import facts_of, may_expose

    try:
        facts = {} if config is None else facts_of(config, installed_version(DEEPSPEED))
    except SettingsError:  # DeepSpeed has accepted it, which is what counts
        facts = {}
    return [patch for patch in patches if may_expose(facts, patch)]


class Announcer:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._said: set[str] = set()

    def announce(self, config: Mapping[str, Any] | None = None) -> None:
        """Log each line once. Only rank 0 speaks."""
        for line in self._lines(config):
            if line not in self._said and log.rank() == 0:
                log.say(line)
            self._said.add(line)

    def _lines(self, config: Mapping[str, Any] | None) -> list[str]:
        frameworks = self._registry.imported()
        patches = {patch.id: patch for framework in frameworks for patch in self._registry.patches(framework)}
        rows = self._registry.status(frameworks)
        applied = [patches[row.id] for row in rows if row.state is State.APPLIED]
        lines = ["applied: " + ", ".join(patch.id for patch in applied)] if applied else []
        changing = _that_can_matter([patch for patch in applied if patch.changes_numbers], config)
        lines += [f"{patch.id} changes results: {patch.changes_numbers}" for patch in changing]
        lines += [
            f"{row.id} is NOT applied ({row.state}: {row.reason}). The fault may remain: {patches[row.id].fault}"
            for row in rows
            if row.state in FAILED
        ]
        return lines
