"""Keep the installed patches in step with what is selected and what has been imported."""

from __future__ import annotations

import importlib
from typing import Callable, Iterable, NamedTuple

from ..errors import PatchError
from .edits import Edits
from .patch import Declined, Framework, Patch, PatchStatus, State

FAILED = (State.UNRECOGNISED, State.CONFLICT)


class Selection(NamedTuple):
    off_because: str = ""  # if set, every patch is off
    enable: frozenset[str] = frozenset()
    disable: frozenset[str] = frozenset()
    strict: bool = False

    def objection_to(self, patch: Patch) -> str:
        if self.off_because:
            return self.off_because
        if patch.id in self.disable:
            return "listed under disable or in DS_GRADFIX_DISABLE"
        return "" if patch.default or patch.id in self.enable else "off unless listed under enable"


def discover(framework: Framework) -> list[Patch]:
    """The framework's patches by module name, except that each comes after those that it requires."""
    import pkgutil

    package = importlib.import_module(framework.patches)
    names = sorted(name for _, name, _ in pkgutil.iter_modules(package.__path__) if not name.startswith("_"))
    modules = [importlib.import_module(f"{framework.patches}.{name}") for name in names]
    by_id = {module.PATCH.id: module.PATCH for module in modules}
    ordered: dict[str, Patch] = {}

    def add(patch: Patch) -> None:
        for required in patch.requires:
            add(by_id[required])
        ordered.setdefault(patch.id, patch)

    for patch in by_id.values():
        add(patch)
    return list(ordered.values())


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
        self._installed: dict[str, Edits] = {}
        self._outcomes: dict[str, tuple[State, str]] = {}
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
        if self._refreshing:  # an `install` imported another framework; the loop below picks it up
            return
        self._refreshing = True
        done: list[Framework] = []
        try:
            while waiting := [framework for framework in self.imported() if framework not in done]:
                self._refresh(waiting[0])
                done.append(waiting[0])
        finally:
            self._refreshing = False
        failed = [s for s in self.status(done) if s.state in FAILED] if self.selection.strict else []
        if failed:
            raise PatchError("strict mode: " + "; ".join(f"{s.id} is {s.state}: {s.reason}" for s in failed))

    def status(self, frameworks: Iterable[Framework] | None = None) -> list[PatchStatus]:
        from .releases import installed_version

        rows = []
        for framework in self.frameworks if frameworks is None else frameworks:
            version = installed_version(framework)
            for patch in self.patches(framework):
                state, reason = self._outcomes.get(patch.id) or self._forecast(framework, patch, version)
                rows.append(PatchStatus(patch.id, state, reason, framework.name, version))
        return rows

    def _forecast(self, framework: Framework, patch: Patch, version: str | None) -> tuple[State, str]:
        waits = f"waits for {framework.module} to be imported"
        if version is None:
            waits += f"; {framework.name} is not installed"
        return self._gate(framework, patch) or (State.PENDING, waits)

    def _gate(self, framework: Framework, patch: Patch) -> tuple[State, str] | None:
        """Why the patch stays off, as far as that is known without looking at its target."""
        from .releases import why_unaffected

        if objection := self.selection.objection_to(patch):
            return State.DISABLED, objection
        if reason := why_unaffected(framework, patch):
            return State.NOT_NEEDED, reason
        for required in patch.requires:
            state, _ = self._outcomes.get(required, (State.PENDING, ""))
            if state in (State.DISABLED, *FAILED):
                return state, f"needs {required}, which is off ({state})"
        return None

    def _refresh(self, framework: Framework) -> None:
        from .releases import installed_version

        version = installed_version(framework)
        for patch in self.patches(framework):
            outcome = self._gate(framework, patch)
            if outcome is not None:
                self._outcomes[patch.id] = outcome
                if patch.id in self._installed:
                    self._installed.pop(patch.id).undo()
            elif patch.id not in self._installed:
                self._outcomes[patch.id] = self._install(framework, patch, version)

    def _install(self, framework: Framework, patch: Patch, version: str | None) -> tuple[State, str]:
        from .releases import is_untested

        edits = Edits(lambda: [other.id for other in self.patches(framework) if other.id in self._installed])
        try:
            patch.install(edits)
        except BaseException as error:
            edits.undo()
            if isinstance(error, Declined):
                return error.state, str(error)
            if isinstance(error, Exception):
                return State.UNRECOGNISED, f"installing it raised {type(error).__name__}: {error}"
            raise
        self._installed[patch.id] = edits
        release = f"{framework.name} {version or '(release unknown)'}"
        if is_untested(framework, version):
            return State.APPLIED, f"{release} is untested, but the faulty code was recognised"
        return State.APPLIED, f"{release} is affected"
