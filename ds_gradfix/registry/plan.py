"""Decide the state of each patch: by the release first, then by the selection, then by what it requires."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from .patch import Patch
from .recognise import Code, Recognition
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


class Decision(NamedTuple):
    state: State
    reason: str
    is_unasked_for: bool = False  # a fault may remain, and the user did not choose that


def plan(
    patches: Sequence[Patch], recognitions: Mapping[str, Recognition], selection: Selection
) -> dict[str, Decision]:
    """A pure function. `patches` come after those that they require, and are pending if they have no recognition."""
    decisions: dict[str, Decision] = {}
    for patch in patches:
        decision = _on_its_own(patch, recognitions.get(patch.id), selection)
        missing = [other for other in patch.requires if decisions[other].state in (State.DISABLED, *FAILED)]
        if missing and decision.state in (State.APPLIED, State.PENDING):
            state = decisions[missing[0]].state
            decision = Decision(state, f"needs {missing[0]}, which is off ({state})", patch.mends)
        decisions[patch.id] = decision
    for patch in patches:
        for other in patch.replaces if decisions[patch.id].state is State.APPLIED else ():
            decisions[other] = Decision(State.NOT_NEEDED, f"{patch.id} takes its place")
    return decisions


def _on_its_own(patch: Patch, recognition: Recognition | None, selection: Selection) -> Decision:
    if recognition is not None and recognition.code is Code.FIXED and not selection.off_because:
        return Decision(State.NOT_NEEDED, recognition.reason)
    if objection := selection.objection_to(patch):
        return Decision(State.DISABLED, objection)
    if recognition is None:
        return Decision(State.PENDING, "")
    if recognition.code is Code.UNKNOWN:
        return Decision(
            State.CONFLICT if recognition.is_conflict else State.UNRECOGNISED, recognition.reason, patch.mends
        )
    if recognition.is_too_old and patch.id not in selection.enable:
        return Decision(State.UNRECOGNISED, TOO_OLD, patch.mends)
    return Decision(State.APPLIED, recognition.reason)
