"""Keep the installed patches in step with what is selected and what has been imported."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable

from ..errors import PatchError
from .discovery import discover
from .installation import Installation
from .patch import Framework, Patch
from .plan import Decision, Selection, plan
from .recognise import Recognition
from .states import PatchStatus, State


class Registry:
    def __init__(
        self,
        frameworks: Iterable[Framework],
        is_imported: Callable[[str], bool],
        find_patches: Callable[[Framework], list[Patch]] = discover,
    ) -> None:
        self.frameworks = tuple(frameworks)
        self.selection = Selection(off_because="not turned on")
        self._is_imported, self._find_patches = is_imported, find_patches
        self._patches: dict[Framework, list[Patch]] = {}
        self._installations = {framework: Installation(framework) for framework in self.frameworks}
        self._recognitions: dict[Framework, dict[str, Recognition]] = {}
        self._stepping: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._bypassed: dict[str, str] = {}  # by patch id
        self._refreshing = False

    def patches(self, framework: Framework) -> list[Patch]:
        if framework not in self._patches:
            self._patches[framework] = self._find_patches(framework)
        return self._patches[framework]

    def all_patches(self) -> list[tuple[Framework, Patch]]:
        return [(framework, patch) for framework in self.frameworks for patch in self.patches(framework)]

    def imported(self) -> list[Framework]:
        return [framework for framework in self.frameworks if self._is_imported(framework.module)]

    def select(self, selection: Selection) -> None:
        self.selection = selection
        self.refresh()

    def refresh(self) -> None:
        """Undo and install until the imported frameworks match the selection."""
        if self._refreshing:  # a probe imported another framework; the loop below picks it up
            return
        self._refreshing = True
        done: list[Framework] = []
        try:
            while waiting := [framework for framework in self.imported() if framework not in done]:
                self._refresh(waiting[0])
                done.append(waiting[0])
        finally:
            self._refreshing = False
        self._bypassed = {}
        self.enforce_strictness()

    def look_for_bypasses(self, *objects: Any) -> None:
        """Any method that these objects override counts too, from now on. The patches stay in place."""
        self._stepping.update({id(each): each for each in objects if hasattr(each, "__dict__")})
        known = list(self._stepping.values())
        self._bypassed = {
            name: why for each in self._installations.values() for name, why in each.bypassed(known).items()
        }

    def enforce_strictness(self) -> None:
        if self.selection.strict:
            decisions = [pair for framework in self.imported() for pair in self.decisions(framework).items()]
            if off := [f"{name} is {o.state}: {o.reason}" for name, o in decisions if o.is_unasked_for]:
                raise PatchError("strict mode: " + "; ".join(off))

    def decisions(self, framework: Framework, selection: Selection | None = None) -> dict[str, Decision]:
        """By patch id. Until the framework is imported, only its number is known."""
        decisions = self._planned(framework, selection)
        for patch in self.patches(framework):
            if patch.id in self._bypassed and decisions[patch.id].state is State.APPLIED:
                decisions[patch.id] = Decision(State.CONFLICT, self._bypassed[patch.id], patch.mends)
        return decisions

    def _planned(self, framework: Framework, selection: Selection | None = None) -> dict[str, Decision]:
        from .evidence import recognition_by_number

        patches, recognitions = self.patches(framework), self._recognitions.get(framework)
        if recognitions is None:
            recognitions = {patch.id: found for patch in patches if (found := recognition_by_number(framework, patch))}
        return plan(patches, recognitions, selection or self.selection)

    def status(
        self, frameworks: Iterable[Framework] | None = None, selection: Selection | None = None
    ) -> list[PatchStatus]:
        from .releases import installed_version

        rows = []
        for framework in self.frameworks if frameworks is None else frameworks:
            version = installed_version(framework)
            waits = f"waits for {framework.module} to be imported"
            waits += f"; {framework.name} is not installed" if version is None else ""
            for patch_id, (state, reason, _) in self.decisions(framework, selection).items():
                reason = waits if state is State.PENDING else reason
                rows.append(PatchStatus(patch_id, state, reason, framework.name, version))
        return rows

    def status_if_enabled(self, patch_id: str) -> PatchStatus:
        """For a patch that is on by default, its status as it is."""
        selection = self.selection._replace(enable=self.selection.enable | {patch_id})
        return next(row for row in self.status(selection=selection) if row.id == patch_id)

    def _refresh(self, framework: Framework) -> None:
        from .evidence import recognition_by_code

        patches, installation = self.patches(framework), self._installations[framework]
        recognitions = self._recognitions.setdefault(framework, {})
        for patch in () if self.selection.off_because else patches:
            if not installation.holds(patch):  # a patch that is in place may hide its own fault
                recognitions[patch.id] = recognition_by_code(framework, patch)
        while True:
            decisions = self._planned(framework)
            failure = installation.change_to([p for p in patches if decisions[p.id].state is State.APPLIED])
            if not failure:
                return
            recognitions.update(failure)
