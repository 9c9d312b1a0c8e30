"""The records that describe a framework, a patch and its state."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Callable, Mapping, NamedTuple

if TYPE_CHECKING:
    from .edits import Edits


class Framework(NamedTuple):
    name: str  # as pip knows it
    module: str  # the end of this module's import triggers the patches
    patches: str  # the package in which every module that defines `PATCH` is a patch
    newest_tested: str
    log_on_import: bool = True  # off where something later can still change the selection


class Patch(NamedTuple):
    id: str
    fault: str  # what goes wrong without the patch, in one line
    affected: str  # `packaging` specifiers, with `||` between alternatives; empty for every release
    install: Callable[[Edits], None]  # checks the target's shape, then edits it
    silent: bool = False  # without the patch a job can finish with wrong weights and no error
    changes_numbers: str = ""  # how the results of a job that ran before will differ
    fixed_in: str = ""  # the first upstream release from which the patch is never needed
    upstream: tuple[str, ...] = ()  # links to reports
    requires: tuple[str, ...] = ()  # patches of the same framework that this one is unsafe or useless without
    default: bool = True
    only_with: tuple[tuple[Framework, str], ...] = ()  # other frameworks, with the releases that the fault needs
    # For `doctor`: the fault needs one of these combinations of config facts, each fact with the values that expose it,
    configs: tuple[Mapping[str, tuple[object, ...]], ...] = ({},)
    only_if: str = ""  # and this of the model or script, which no config shows.


class State(str, enum.Enum):
    PENDING = "pending"
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    DISABLED = "disabled"
    UNRECOGNISED = "unrecognised"
    CONFLICT = "conflict"

    def __str__(self) -> str:
        return self.value


class PatchStatus(NamedTuple):
    id: str
    state: State
    reason: str
    framework: str
    version: str | None


class Declined(Exception):
    """Raised by a patch's `install`, with the reason, to stay off."""

    state: State


class NotNeeded(Declined):
    """The target already holds the fix."""

    state = State.NOT_NEEDED


class Unrecognised(Declined):
    """The target is not the code that the patch was written for."""

    state = State.UNRECOGNISED


class Conflict(Declined):
    """Another package has put its own code in the target's place."""

    state = State.CONFLICT
