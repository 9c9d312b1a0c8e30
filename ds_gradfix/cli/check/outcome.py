"""What came of one run of the user's command."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from ...checking.report import MATCH, MISMATCH, NOT_CHECKED
from ...checking.trial import Status

FAILED = "failed"


@dataclasses.dataclass
class TrialRun:
    name: str
    statuses: list[Status] = dataclasses.field(default_factory=list)  # the latest of each rank, in their order
    failure: str = ""
    stopped_because: str = ""  # if the command gave up on a job that had not failed
    first_error: str = ""
    traceback: list[str] = dataclasses.field(default_factory=list)  # of the first error
    output: list[str] = dataclasses.field(default_factory=list)  # the last lines
    log: str | None = None  # the path of all the output, if it is kept
    refused_writes: list[str] = dataclasses.field(default_factory=list)  # errors that the view may have caused, and how
    skipped_uploads: list[str] = dataclasses.field(default_factory=list)

    @property
    def checks(self) -> list[dict[str, Any]]:
        """Each once, as its lowest rank on this host has it."""
        found: dict[str, dict[str, Any]] = {}
        for check in (check for status in self.statuses for check in status.checks):
            found.setdefault(check["id"], {key: value for key, value in check.items() if key != "id"})
        return list(found.values())

    @property
    def changed(self) -> list[str]:
        """The patches that changed results, on any rank."""
        return sorted({patch for status in self.statuses for patch in status.changed})

    @property
    def verdict(self) -> str:
        verdicts = {check["verdict"] for check in self.checks}
        if MISMATCH in verdicts:
            return MISMATCH
        return FAILED if self.failure else MATCH if verdicts == {MATCH} else NOT_CHECKED

    @property
    def is_judged(self) -> bool:
        return self.verdict in (MATCH, MISMATCH)

    @property
    def went_well(self) -> bool:
        """Whether the run reached a verdict without failing. A mismatch counts too."""
        return self.is_judged and not self.failure

    @property
    def acted(self) -> dict[str, int]:
        """How often each patch acted, on the rank where it did so most."""
        counts: collections.Counter[str] = collections.Counter()
        for status in self.statuses:
            counts |= collections.Counter(status.acted)
        return dict(sorted(counts.items()))

    @property
    def ended_early(self) -> str:
        """Why the run ended before its steps were checked, if not by a failure."""
        endings = [status.ended for status in self.statuses if status.ended is not None]
        return max(endings) if endings else "" if self.failure else self.stopped_because or "the job ended by itself"
