"""One run of the user's command, stock or patched, and what came of it."""

from __future__ import annotations

import collections
import dataclasses
import os
import subprocess
import sys
import time
from typing import Any, BinaryIO, Sequence

from ..checking.report import MATCH, MISMATCH, NOT_CHECKED
from ..checking.trial import Status, Trial
from .check_processes import running
from .run import with_site_hook

FAILED = "failed"
_TAIL_LINES = 40
_GRACE_SECONDS = 3.0  # for the other ranks' last news, once one has ended
_QUIET_SECONDS = 30.0


@dataclasses.dataclass
class Run:
    name: str
    statuses: dict[int, Status] = dataclasses.field(default_factory=dict)  # the latest of each rank
    output: collections.deque[str] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_TAIL_LINES))
    failure: str = ""

    @property
    def checks(self) -> list[dict[str, Any]]:
        return [check for _, status in sorted(self.statuses.items()) for check in status.checks]

    @property
    def verdict(self) -> str:
        verdicts = {check["verdict"] for check in self.checks}
        if MISMATCH in verdicts:
            return MISMATCH
        return FAILED if self.failure else MATCH if verdicts == {MATCH} else NOT_CHECKED

    @property
    def acted(self) -> dict[str, int]:
        """The most on any rank."""
        counts: collections.Counter[str] = collections.Counter()
        for status in self.statuses.values():
            counts |= collections.Counter(status.acted)
        return dict(sorted(counts.items()))

    @property
    def skipped_saves(self) -> list[str]:
        return sorted({name for status in self.statuses.values() for name in status.skipped_saves})

    @property
    def ended_early(self) -> str:
        """Why the run ended before its steps were checked, if not by a failure."""
        endings = [status.ended for status in self.statuses.values() if status.ended is not None]
        return max(endings) if endings else "" if self.failure else "the job ended by itself"


def run_trial(name: str, command: Sequence[str], trial: Trial, timeout: float | None) -> Run:
    run, environment = Run(name), {**with_site_hook(os.environ), **trial.variables()}
    with open(trial.log, "ab") as log, open(trial.log, "rb") as reader, running(command, environment, log) as process:
        _Watcher(run, reader, trial.steps).watch(process, timeout)
    return run


class _Watcher:
    def __init__(self, run: Run, log: BinaryIO, steps: int) -> None:
        self._run, self._log, self._steps = run, log, steps
        self._started = self._told_at = time.monotonic()
        self._partial, self._progress = b"", ""

    def watch(self, process: subprocess.Popen[bytes], timeout: float | None) -> None:
        run, ended_at = self._run, None
        self._tell("started")
        while True:
            code, now = process.poll(), time.monotonic()
            self._read(to_the_end=code is not None)
            self._show_progress(now)
            ended = [status for status in run.statuses.values() if status.ended is not None]
            if ended:
                ended_at = ended_at or now
                if len(ended) >= ended[0].ranks or now > ended_at + _GRACE_SECONDS or code is not None:
                    return
            elif code is not None:
                run.failure = f"the job exited with code {code}" if code else ""
                return
            elif timeout is not None and now > self._started + timeout:
                run.failure = f"the job was still running after {timeout:g} s"
                return
            time.sleep(0.05)

    def _read(self, to_the_end: bool) -> None:
        *lines, self._partial = (self._partial + self._log.read() + b"\n" * to_the_end).split(b"\n")
        for line in (each.decode(errors="replace").rstrip() for each in lines):
            if status := Status.in_line(line):
                self._run.statuses[status.rank] = status
            elif line:
                self._run.output.append(line.rpartition("\r")[2])  # the last state of a progress bar

    def _show_progress(self, now: float) -> None:
        checks = self._run.checks
        done = min((len(check["steps"]) for check in checks), default=0)
        progress = f"{done} of {self._steps} steps checked" if checks else ""
        if progress != self._progress:
            self._progress = progress
            self._tell(progress)
        elif now > self._told_at + _QUIET_SECONDS:
            self._tell(f"last output: {self._run.output[-1]:.100}" if self._run.output else "no output yet")

    def _tell(self, news: str) -> None:
        self._told_at = time.monotonic()
        print(f"[{self._run.name}, {self._told_at - self._started:.0f} s] {news}", file=sys.stderr, flush=True)
