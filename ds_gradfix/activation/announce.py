"""The log at the start of a job: one line for each framework that it uses, and one for each fault that may remain."""

from __future__ import annotations

import functools
from typing import Any, Mapping

from .. import log
from ..errors import SettingsError
from ..registry import Edits, Framework, Original, Registry, State, Target


class Announcer:
    """Logs a framework's lines when the job first uses it. An import is no sign of use: trainers import many."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._watches: dict[Framework, Edits] = {}
        self._in_use: list[Framework] = []
        self._said: set[str] = set()

    def follow_selection(self) -> None:
        """Call it after each change of the selection, and each import of a framework."""
        for framework in self._registry.imported():
            if self._registry.selection.off_because:
                self._stop_watching(framework)
            elif framework in self._in_use:
                self._say_what_is_off(framework)
            elif framework not in self._watches:
                self._watch(framework)

    def note_use(self, framework: Framework, config: Mapping[str, Any] | None = None) -> None:
        if self._registry.selection.off_because or framework in self._in_use:
            return
        self._in_use.append(framework)
        self._stop_watching(framework)
        from ..registry.releases import is_too_old, why_untested

        rows = self._registry.status([framework])
        count = sum(row.state is State.APPLIED for row in rows)
        version = rows[0].version
        release = f"{framework.name} {version or '(release unknown)'}"
        if untested := why_untested(framework, version):
            release += f", which is untested ({untested})"
        ending = "One that changes this job's results will say so."
        if config is not None and (needed := self._needed_by(config, framework, version)):
            ending = f"This config needs {', '.join(needed)}. {ending}"
        if is_too_old(framework, version):
            ending = "Its faults may remain: a patch is applied there only if you list it under enable."
        self._say(f"applied: {count} of {len(rows)} patches for {release}. {ending}")
        self._say_what_is_off(framework)

    def _needed_by(self, config: Mapping[str, Any], framework: Framework, version: str | None) -> list[str]:
        from .facts import certainly_applies, facts_of

        try:
            facts = facts_of(config, version)
        except SettingsError:  # DeepSpeed has accepted the config, and that is what counts
            return []
        decisions = self._registry.decisions(framework)
        applied = (patch for patch in self._registry.patches(framework) if decisions[patch.id].state is State.APPLIED)
        return [patch.id for patch in applied if patch.mends and certainly_applies(patch, version, facts)]

    def _watch(self, framework: Framework) -> None:
        edits = self._watches[framework] = Edits()
        for target in filter(Target.exists, map(Target, framework.entry_points)):
            edits.wrap(target.owner(), target.name, functools.partial(self._entered, framework))

    def _stop_watching(self, framework: Framework) -> None:
        self._watches.pop(framework, Edits()).undo()

    def _entered(self, framework: Framework, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self.note_use(framework)
        return original(*args, **kwargs)

    def _say_what_is_off(self, framework: Framework) -> None:
        from ..registry.releases import installed_version, is_too_old

        decisions, selection = self._registry.decisions(framework), self._registry.selection
        is_said_already = is_too_old(framework, installed_version(framework))  # by `note_use`, for all but `enable`
        for patch in self._registry.patches(framework):
            state, reason, is_unasked_for = decisions[patch.id]
            if is_said_already and patch.id not in selection.enable:
                continue
            if is_unasked_for or (state is State.DISABLED and patch.default and patch.mends):
                self._say(f"{patch.id} is NOT applied ({state}: {reason}). The fault may remain: {patch.fault}")

    def _say(self, line: str) -> None:
        """Once, on rank 0."""
        if line not in self._said and log.rank() == 0:
            log.say(line)
        self._said.add(line)
