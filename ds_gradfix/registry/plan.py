"""Decide the state of each patch: by the release first, then by the selection, then by what it requires."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from .patch import Patch
from .recognise import Finding, Verdict
from .states import FAILED, State

TOO_OLD = "it has not been shown on so old a release, which is untested; list it under enable to try it"
_OPT_IN = "off unless listed under enable or in DS_GRADFIX_ENABLE"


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
        return "" if patch.default or patch.id in self.enable else _OPT_IN


class Outcome(NamedTuple):
    state: State
    reason: str
    is_unasked_for: bool = False  # a fault may remain, and the user did not choose that


def plan(patches: Sequence[Patch], findings: Mapping[str, Finding], selection: Selection) -> dict[str, Outcome]:
    """A pure function. `patches` come after those that they require, and are pending if they have no finding."""
    outcomes: dict[str, Outcome] = {}
    for patch in patches:
        outcome = _on_its_own(patch, findings.get(patch.id), selection)
        missing = [other for other in patch.requires if outcomes[other].state in (State.DISABLED, *FAILED)]
        if missing and outcome.state in (State.APPLIED, State.PENDING):
            state = outcomes[missing[0]].state
            outcome = Outcome(state, f"needs {missing[0]}, which is off ({state})", patch.mends)
        outcomes[patch.id] = outcome
    for patch in patches:
        for other in patch.replaces if outcomes[patch.id].state is State.APPLIED else ():
            outcomes[other] = Outcome(State.NOT_NEEDED, f"{patch.id} takes its place")
    return outcomes


def _on_its_own(patch: Patch, finding: Finding | None, selection: Selection) -> Outcome:
    if finding is not None and finding.verdict is Verdict.FIXED and not selection.off_because:
        return Outcome(State.NOT_NEEDED, finding.reason)
    if objection := selection.objection_to(patch):
        return Outcome(State.DISABLED, objection)
    if finding is None:
        return Outcome(State.PENDING, "")
    if finding.verdict is Verdict.UNKNOWN:
        return Outcome(State.CONFLICT if finding.is_conflict else State.UNRECOGNISED, finding.reason, patch.mends)
    if finding.is_too_old and patch.id not in selection.enable:
        return Outcome(State.UNRECOGNISED, TOO_OLD, patch.mends)
    return Outcome(State.APPLIED, finding.reason)
