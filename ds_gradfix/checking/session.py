"""One check: which steps it judges, what it says, and when it ends."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .. import log
from ..errors import MismatchError
from ..registry import Edits
from ..views.layout import UnknownLayout
from . import words
from .audit.findings import Finding
from .audit.merged import MergedAudit
from .audit.watch import MOST_SKIPPED_STEPS
from .checkers import Checkers
from .job import Job
from .judging.step import NOTHING_ARRIVED, Judge, Judgement
from .ledger import Ledger
from .options import CheckOptions
from .report import Mismatch, Report
from .window import Window

MOST_DOUBTED_STEPS = 5  # in a row


class Check:
    """`verdict` and `findings` cover the steps judged so far, and are the same on every rank."""

    def __init__(self, job: Job, options: CheckOptions) -> None:
        self.report, self.finished = Report(), False
        self.job, self.options = job, options
        terms = f"{options.steps},{options.every},{options.raises} from {job.steps_taken}"
        self._checkers = Checkers(job.ranks(), terms)
        self.speaks, self.ranks = self._checkers.speaks, self._checkers.size
        self._edits = Edits()
        self._judge: Judge | None = None
        self._audit: MergedAudit | None = None
        self._window: Window | None = None
        self._skipped = self._doubted = 0
        self._said: set[frozenset[str]] = set()
        try:
            self._ledger = Ledger(job.layout(), job.stages())
        except UnknownLayout as error:
            self._refuse(str(error))
        except (AttributeError, KeyError, TypeError) as error:
            self._refuse(f"this release is laid out in an unknown way ({type(error).__name__}: {error})")
        else:
            self._checkers.sign_in()
            self._audit = MergedAudit(job.model, options.steps)
            self._window = Window(job, self._ledger, at_step_start=False)
            job.follow_steps(self._edits, self._around_step, self.finish)

    @property
    def verdict(self) -> str:
        """One of "match", "mismatch" and "not checked"."""
        return self.report.verdict

    @property
    def findings(self) -> list[Mismatch]:
        """Empty unless the verdict is "mismatch"."""
        return self.report.findings

    @property
    def audit_findings(self) -> list[Finding]:
        """The parameters that are not being trained, which PyTorch would not train either."""
        return self.report.audit_findings

    @property
    def reason(self) -> str:
        """Why the verdict is "not checked"."""
        return "" if self.report.steps else self.report.reason

    def __str__(self) -> str:
        return "\n  ".join(words.lines(self.report))

    def finish(self) -> list[Mismatch]:
        """End the check now. Call it on all ranks between the same two steps."""
        self.finished = True
        self._edits.undo()
        self._close_window()
        if self._audit is not None:
            self._audit.finish()
        return self.findings

    def _refuse(self, reason: str) -> None:
        self._checkers.withdraw(reason)
        self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self.report.reason = reason
        if self.report.steps:
            self.report.note(f"the steps after step {self.report.steps[-1]}: {reason}")
        self.finish()
        if self._checkers.is_first_to_speak():
            log.say(f"check: {self}")

    def _say(self, message: str) -> None:
        if self._checkers.speaks:
            log.say(f"check: {message}")

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.close()
            self._window = None

    def _around_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._window is not None and self._judge is None:
            if obstacle := self._checkers.roll_call(self._ledger.layout.device):
                self._give_up(obstacle)
            else:
                self._judge = Judge(self._ledger, self._checkers)
        if self._window is None or self._judge is None:
            result = original(*args, **kwargs)
        else:
            step = functools.partial(original, *args, **kwargs)
            result, judgement = self._window.take_step(step, self._judge, self.options.raises)
            self._record(judgement, self._judge)
        every = self.options.every
        if every and self._window is None and not self.finished and (self.job.steps_taken + 1) % every == 0:
            self._window = Window(self.job, self._ledger, at_step_start=True)
        return result

    def _record(self, judgement: Judgement, judge: Judge) -> None:
        if judgement.doubt == NOTHING_ARRIVED and self._audit is not None:
            judgement.add(self._audit.lost(judgement.number, self._ledger.layout, judge.catalogue, self._checkers))
            if judgement.findings:
                judgement.doubt = ""
        if not judgement.counts:
            self._pass_over(judgement)
            return
        report, self._skipped, self._doubted = self.report, 0, 0
        known = len(report.findings)
        judge.enter(judgement, report)
        if judgement.audit_is_clear:  # on every rank, so no collective is needed to merge it
            self._audit = None
        if self._audit is not None:
            self._ledger.audit_is_clear = self._audit.finish_if_all_train()
            if len(report.steps) == self._audit.steps:
                self._audit.merge_into(report, self._ledger.layout, judge.catalogue, self._checkers)
                self._audit = None
        if self.options.every:
            self.job.monitor(judgement.worst_error)
        news = report.findings[known:]
        if news and self.options.raises:
            self.finish()
            raise MismatchError(str(self))
        self._tell(news)
        if len(report.steps) >= self.options.steps and self.options.every != 1:
            self._close_window() if self.options.every else self.finish()

    def _pass_over(self, judgement: Judgement) -> None:
        self._skipped += judgement.skipped
        self._doubted += not judgement.skipped
        reason = judgement.doubt or "the optimizer has skipped every step, as it does after an overflow"
        if judgement.doubt:
            self.report.note(f"step {judgement.number}: {reason}")
        if not self.report.steps:
            self.report.reason = reason
        if self._skipped >= MOST_SKIPPED_STEPS or self._doubted >= MOST_DOUBTED_STEPS:
            self._give_up(reason)

    def _tell(self, news: list[Mismatch]) -> None:
        """Log each new fault at once. Without a fault, log one report after the first steps."""
        report, causes = self.report, frozenset(finding.cause for finding in news)
        is_due = len(report.steps) == self.options.steps
        if causes and causes not in self._said:
            self._said.add(causes)
            self._say("\n  ".join(words.mismatch(news, report)))
        if is_due and not report.findings:
            self._say(str(self))
        elif is_due and report.audit_findings:
            self._say("\n  ".join(words.audit(report)))
