"""A process's part in a trial: report on each step, and stop once the steps are checked."""

from __future__ import annotations

import functools
import os
import sys
import time
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from _ds_gradfix_boot.import_hook import when_imported

from ... import log
from ...registry import Edits
from ...registry.activity import report
from .. import automatic, words
from . import Status, Trial, finite
from .saves import SaveGuard

if TYPE_CHECKING:
    from ..job import Job
    from ..session import Check

MOST_UNCHECKED_STEPS = 100  # of a job that has no engine, or of one engine while another is yet to be checked
_PARTING_SECONDS = 15.0  # in which the command ends the launcher, before that can go on to whatever follows the job


def join() -> None:
    """Called as Python starts."""
    Rank(Trial.from_environment()).install()


class Rank:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._edits = trial, Edits()
        self._guard = SaveGuard(trial.started, self._end, self._post)
        self._checks: list[Check] = []
        self._unchecked_steps = 0

    def install(self) -> None:
        automatic.listeners.append(self._follow)
        self._guard.install(self._edits)
        when_imported("torch", self._follow_plain_optimizers)
        when_imported("transformers.trainer", self._follow_trainer)

    def _follow(self, check: Check, job: Job) -> None:
        self._checks.append(check)
        self._guard.training_has_begun = True
        job.follow_steps(self._edits, functools.partial(self._step, check), lambda: None)
        self._post()

    def _step(self, check: Check, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._unchecked_steps += check.finished
        result = original(*args, **kwargs)
        if all(each.finished for each in self._checks) or self._unchecked_steps >= MOST_UNCHECKED_STEPS:
            self._end("")
        self._post()
        return result

    def _follow_plain_optimizers(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def stepped(*_: Any) -> None:
            self._guard.training_has_begun = True
            self._unchecked_steps += not self._checks
            if not self._checks and self._unchecked_steps >= MOST_UNCHECKED_STEPS:
                self._end("the job trains without DeepSpeed's engine and without get_megatron_optimizer")

        register_optimizer_step_post_hook(stepped)

    def _follow_trainer(self) -> None:
        """What follows `train` in such a script is its final save."""

        def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
            original(*args, **kwargs)
            self._end("training ended")

        self._edits.wrap(sys.modules["transformers.trainer"].Trainer, "train", train)

    def _post(self, ended: str | None = None) -> None:
        summaries = [_summary(check) for check in self._checks if check.speaks]
        ranks = max((check.ranks for check in self._checks), default=1)
        status = Status(log.rank(), ranks, summaries, report(), self._guard.skipped, ended)
        try:
            with open(os.open(self._trial.log, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                file.write(status.line())
        except OSError:  # on another host, whose output the launcher relays
            os.write(1, status.line())

    def _end(self, why: str) -> NoReturn:
        """Runs no `finally` and no exit handler, in which scripts save."""
        self._post(why)
        time.sleep(_PARTING_SECONDS)
        os._exit(0)


def _summary(check: Check) -> dict[str, Any]:
    found = check.report
    return {
        "verdict": found.verdict,
        "reason": check.reason or None,
        "steps": found.steps,
        "parameters": len(found.parameters),
        "worst_error": finite(found.worst_error),
        "findings": [{**f._asdict(), "ratio": finite(f.ratio), "error": finite(f.error)} for f in found.findings],
        "audit_findings": [finding._asdict() for finding in found.audit_findings],
        "loss_weights": [weight._asdict() for weight in found.loss_weights],
        "not_covered": words.gaps(found),
        "text": words.lines(found),
    }
