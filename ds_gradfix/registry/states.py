"""The states that a patch can be in, and the exceptions with which a probe chooses one."""

from __future__ import annotations

import enum
from typing import NamedTuple


class State(str, enum.Enum):
    PENDING = "pending"
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    DISABLED = "disabled"
    UNRECOGNISED = "unrecognised"
    CONFLICT = "conflict"

    def __str__(self) -> str:
        return self.value


FAILED = (State.UNRECOGNISED, State.CONFLICT)


class PatchStatus(NamedTuple):
    id: str
    state: State
    reason: str
    framework: str
    version: str | None


class Declined(Exception):
    """Raised by a probe, with the reason, unless it finds the fault."""

    state: State


class NotNeeded(Declined):
    """The target holds the fix. This needs proof: something that only the fixed code has or does."""

    state = State.NOT_NEEDED


class Unrecognised(Declined):
    """The target is not the code that the patch was written for."""

    state = State.UNRECOGNISED


class Conflict(Declined):
    """Another package has put its own code in the target's place."""

    state = State.CONFLICT
