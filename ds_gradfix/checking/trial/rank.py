"""A process's part in a trial: report on each step, and stop once the steps are checked."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import time
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from _ds_gradfix_boot.trial import NEWS, Membership

from ... import log
from ...registry import Edits
from ...registry.activity import changed_results, report
from .. import words
from ..listeners import listeners
from . import Status
from .unseen import UnseenTraining

if TYPE_CHECKING:
    from ..job import Job
    from ..session import Check

MOST_UNCHECKED_STEPS = 100  # of one engine, while another is yet to be checked
_PARTING_SECONDS = 15.0  # time for the command to end the launcher, which would otherwise go on to its next job


class Rank:
    def __init__(self, membership: Membership) -> None:
        self._membership, self._edits = membership, Edits()
        self._unseen = UnseenTraining(self._end)
        self._checks: list[Check] = []
        self._unchecked_steps = 0

    def install(self) -> None:
        listeners.append(self._follow)
        self._unseen.install()

    def _follow(self, check: Check, job: Job) -> None:
        self._checks = [each for each in self._checks if not each.was_replaced] + [check]
        self._membership.has_engine = True
        self._unseen.engine_built(getattr(job.model, "gradient_accumulation_steps", lambda: 1)())
        job.follow_steps(self._edits, functools.partial(self._step, check), lambda: None)
        self._post()

    def _step(self, check: Check, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if check not in self._checks:
            return original(*args, **kwargs)
        self._unchecked_steps += check.finished
        with self._unseen.seen_step():
            result = original(*args, **kwargs)
        if all(each.finished for each in self._checks):
            self._end("")
        if self._unchecked_steps >= MOST_UNCHECKED_STEPS:
            self._end(f"one engine took {self._unchecked_steps} more steps while the check waited for another")
        self._post()
        return result

    def _post(self, ended: str | None = None) -> None:
        summaries = [_summary(check) for check in self._checks]
        ranks = max((check.ranks for check in self._checks), default=1)
        status = Status(log.rank(), ranks, summaries, report(), changed_results(), ended)
        self._membership.post(f"{NEWS}{status.rank}", status._asdict())

    def _end(self, why: str) -> NoReturn:
        """Runs no `finally`, exit handler or signal handler, in which scripts save and upload."""
        try:
            with contextlib.suppress(ValueError):  # not the main thread
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._post(why)
            time.sleep(_PARTING_SECONDS)
        finally:
            os._exit(1)  # the job has not finished, and no launcher should think so


def _finite(number: float) -> float | None:
    """JSON has no infinity and no NaN."""
    return number if math.isfinite(number) else None


def _summary(check: Check) -> dict[str, Any]:
    found = check.report
    return {
        "id": check.key,
        "verdict": found.verdict,
        "reason": check.reason or None,
        "steps": found.steps,
        "parameters": len(found.parameters),
        "worst_error": _finite(found.worst_error),
        "tolerance": found.tolerance,
        "loss_is_judged": found.loss_is_judged,
        "notes": found.notes,
        "deep": found.depth and {**found.depth._asdict(), "reason": found.depth.reason or None},
        "findings": [{**f._asdict(), "ratio": _finite(f.ratio), "error": _finite(f.error)} for f in found.findings],
        "audit_findings": [finding._asdict() for finding in found.audit_findings],
        "loss_weights": [weight._asdict() for weight in found.loss_weights],
        "not_covered": words.gaps(found),
        "text": words.lines(found),
    }
