"""Follow a run until its steps are checked, or until it is clear that they will not be."""

from __future__ import annotations

import contextlib
import json
import signal
import sys
import time
from pathlib import Path
from typing import Any, Sequence

import psutil

from _ds_gradfix_boot import TRIAL_VARIABLE, trial

from ...checking.trial import Status
from .log import Log
from .outcome import TrialRun
from .processes import RunningCommand

_GRACE_SECONDS = 3.0  # for the other ranks' last news, once one has ended
_QUIET_SECONDS = 30.0
_EXIT_SECONDS = 30.0  # for a job to end by itself, once a rank has raised
_UNREACHED_SECONDS = 10.0  # a launch script may use torch briefly in some other Python
_OUTSIDE = (
    "a process of the job started outside the view, as on another host or under srun, and was ended before its script "
    "began. Check on one host, or inside the real job with DS_GRADFIX=1, or with --in-place"
)


class Watcher:
    def __init__(self, run: TrialRun, folder: Path, log: Log, steps: int) -> None:
        self._run, self._folder, self._log, self._steps = run, folder, log, steps
        self._started = self._told_at = time.monotonic()
        self._first_seen: dict[object, float] = {}
        self._reached: set[psutil.Process] = set()
        self._unreached, self._searched_at, self._progress = "", 0.0, ""

    def watch(self, job: RunningCommand, timeout: float | None) -> None:
        """Fills in the run before the job is ended, since ending it makes its processes print errors of their own."""
        run, log = self._run, self._log
        while not self._is_over(job, timeout):
            time.sleep(0.05)
        log.read(to_the_end=True)
        if run.failure:
            run.first_error, run.traceback = log.first_error(self._posted(trial.ERROR))
            log.explain(run.first_error)
        run.output = list(log.tail)
        run.refused_writes = [f"{line:.200}: {cause}" for cause, line in log.explained.items()]
        run.skipped_uploads = sorted(path.name[len(trial.UPLOAD) :] for path in self._folder.glob(f"{trial.UPLOAD}*"))

    def tell(self, news: str) -> None:
        self._told_at = time.monotonic()
        print(f"[{self._run.name}, {self._told_at - self._started:.0f} s] {news}", file=sys.stderr, flush=True)

    def _is_over(self, job: RunningCommand, timeout: float | None) -> bool:
        run, code = self._run, job.exit_code()
        self._log.read(to_the_end=code is not None)
        run.statuses = sorted((Status(**each) for each in self._posted(trial.NEWS)), key=lambda status: status.rank)
        self._show_progress()
        if ended := [status for status in run.statuses if status.ended is not None]:
            return len(ended) >= ended[0].ranks or self._has_lasted("ended", _GRACE_SECONDS) or code is not None
        if self._log.says_outside_the_view:
            run.failure = _OUTSIDE
        elif code:
            run.failure = f"the job exited with code {code}" if code > 0 else f"the job died: {signal.strsignal(-code)}"
        elif code == 0:
            run.stopped_because = "" if run.statuses else self._unreached or _left_behind(job.processes())
            return True
        elif timeout is not None and time.monotonic() > self._started + timeout:
            run.failure = f"the job was still running after {timeout:g} s"
        elif any(error["has_engine"] for error in self._posted(trial.ERROR)):
            run.failure = "a rank raised, and the job did not end" if self._has_lasted("raised", _EXIT_SECONDS) else ""
        elif not run.statuses and self._trains_unreached(job):
            run.stopped_because = self._unreached
        return bool(run.failure or run.stopped_because)

    def _posted(self, prefix: str) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in self._folder.glob(f"{prefix}*")]

    def _has_lasted(self, state: object, seconds: float) -> bool:
        """Whether `seconds` have passed since the first call for this `state`."""
        return time.monotonic() > self._first_seen.setdefault(state, time.monotonic()) + seconds

    def _trains_unreached(self, job: RunningCommand) -> bool:
        """A process that has not joined the trial reports nothing, and would never stop."""
        if time.monotonic() < self._searched_at + 1:
            return False
        self._searched_at = time.monotonic()
        for process in set(job.processes()) - self._reached if psutil.LINUX else ():
            with contextlib.suppress(psutil.Error, OSError):  # psutil raises either for a process that is just ending
                files = [mapping.path for mapping in process.memory_maps()]
                if any(file.endswith(trial.ORDER) for file in files):
                    self._reached.add(process)
                elif any("libtorch_python" in file for file in files):
                    self._unreached = (
                        f"the check cannot see the steps of `{' '.join(process.cmdline()):.100}`, which it did not "
                        f"reach. Install ds_gradfix for that Python, and let launchers pass on {TRIAL_VARIABLE}"
                    )
                    if self._has_lasted(process, _UNREACHED_SECONDS):
                        return True
        return False

    def _show_progress(self) -> None:
        checks, tail = self._run.checks, self._log.tail
        done = min((len(check["steps"]) for check in checks), default=0)
        progress = f"{done} of {self._steps} steps checked" if checks else ""
        if progress != self._progress:
            self._progress = progress
            self.tell(progress)
        elif time.monotonic() > self._told_at + _QUIET_SECONDS:
            self.tell(f"last output: {tail[-1]:.100}" if tail else "no output yet")


def _left_behind(processes: Sequence[psutil.Process]) -> str:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if command := " ".join(process.cmdline()):
                return f"the command returned and left `{command:.100}` in the background. Let it wait for the job"
    return ""
