"""A run of the user's command that is there only to be checked, as `ds-gradfix check` makes them.

The command tells the run's processes what to do in one variable, and they answer with marked lines in its log.
"""

from __future__ import annotations

import json
import math
import os
from typing import Any, NamedTuple

from _ds_gradfix_boot import TRIAL_VARIABLE

_MARK = "[ds_gradfix trial] "


class Trial(NamedTuple):
    patched: bool
    steps: int
    started: float  # the time at which the command was given: older files are the user's
    log: str

    def variables(self) -> dict[str, str]:
        """Launchers pass the value through a shell, so it has no quotes or spaces."""
        packed = f"{self.patched:d}:{self.steps}:{self.started}:{os.fsencode(self.log).hex()}"
        return {TRIAL_VARIABLE: packed, "DS_GRADFIX": f"{self.patched:d}"}

    @classmethod
    def from_environment(cls) -> Trial:
        patched, steps, started, log = os.environ[TRIAL_VARIABLE].split(":")
        return cls(patched == "1", int(steps), float(started), os.fsdecode(bytes.fromhex(log)))


class Status(NamedTuple):
    """One rank's latest news."""

    rank: int
    ranks: int
    checks: list[dict[str, Any]]  # the summaries of those that this rank speaks for
    acted: dict[str, int]
    skipped_saves: list[str]
    ended: str | None  # why, if not because all steps are checked

    def line(self) -> bytes:
        return f"\n{_MARK}{json.dumps(self._asdict())}\n".encode()

    @classmethod
    def in_line(cls, line: str) -> Status | None:
        try:
            return cls(**json.loads(line.partition(_MARK)[2])) if _MARK in line else None
        except ValueError:  # a launcher has mixed two ranks' output
            return None


def finite(number: float) -> float | None:
    """JSON has no other numbers."""
    return number if math.isfinite(number) else None
