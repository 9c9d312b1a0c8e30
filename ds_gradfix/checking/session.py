"""One check: which steps it judges, what it says, and when it ends."""

from __future__ import annotations

import atexit
import functools
import weakref
from typing import Any, Callable

from .. import log
from ..errors import MismatchError
from ..peers.job import is_dry_run
from ..registry import Edits
from ..views.layout import UnknownLayout
from . import words
from .audit.findings import Finding
from .audit.merged import MergedAudit
from .audit.watch import MOST_SKIPPED_STEPS
from .certainty import Standing, Stop, certain_stop
from .checkers import Abandoned, Checkers
from .job import Job
from .judging.step import NOTHING_ARRIVED, Judge, Judgement
from .ledger import Ledger
from .ledger.doubts import Doubts, as_failure
from .options import CheckOptions
from .report import BUSY, Mismatch, Report
from .window import CheckedStep, Window

MOST_DOUBTED_STEPS = 5  # in a row
_running: weakref.WeakSet[Check] = weakref.WeakSet()


class Check:
    """`verdict` and `findings` cover the steps judged so far, and are the same on every rank.

    `standing` is needed if the options leave it open whether a mismatch raises.
    """

    def __init__(self, job: Job, options: CheckOptions, standing: Callable[[], Standing] | None = None) -> None:
        self.report, self.options = Report(), options
        self.finished = self.was_replaced = False
        self._standing = standing if options.raises is None else None
        self._edits, self._doubts = Edits(), Doubts(self._stop_watching)
        self._job: Job | None = job
        self._ledger: Ledger | None = None
        self._judge: Judge | None = None
        self._audit: MergedAudit | None = None
        self._window: Window | None = None
        self._stop: Stop | None = None
        self._skipped = self._doubted = self._deep_steps = 0
        self._due = options.steps  # the number of judged steps at which the first ones are done
        self._said: set[frozenset[str]] = set()
        self._checkers = Checkers(job.ranks(), f"{options} from {job.steps_taken}")
        self.key, self.ranks = self._checkers.key, self._checkers.size
        try:
            self._begin(job)
        except Exception as error:
            reason = str(error) if isinstance(error, UnknownLayout) else as_failure(error)
            self._checkers.withdraw(reason)
            self._give_up(reason)

    def _begin(self, job: Job) -> None:
        if is_dry_run():
            raise UnknownLayout("on torch's fake backend no other rank answers")
        self._ledger = ledger = Ledger(job.layout(), job.stages(), self._doubts)
        ledger.may_stop = self._standing is not None
        self._audit = MergedAudit(job.model, self.options.steps, ledger)
        self._window = Window(job, ledger, at_step_start=False)
        job.follow_steps(self._edits, self._around_step, self._job_ended)
        self._checkers.sign_in(ledger.layout.device)
        self._go_deep_if_due(job)
        _running.add(self)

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
        return self.report.why_not_checked

    def __str__(self) -> str:
        return "\n  ".join(words.lines(self.report))

    def finish(self) -> list[Mismatch]:
        """End the check now. Call it on all ranks between the same two steps."""
        if not self.finished:
            self._checkers.withdraw("one rank has ended or replaced the check")
            self._release()
        return self.findings

    def make_way(self) -> None:
        """For a check with other options, or of another optimizer."""
        self.was_replaced = not self.report.steps
        self.finish()

    def check_again(self) -> None:
        """After a resume: the next steps are first steps too."""
        self._due = len(self.report.steps) + self.options.steps
        if self._job is not None and self._ledger is not None and self._window is None:
            self._ledger.may_stop = self._standing is not None
            self._window = Window(self._job, self._ledger, at_step_start=False)

    def _job_ended(self) -> None:
        has_stepped = self._judge is not None
        if not self.finished and has_stepped and len(self.report.steps) < self._due and not self.findings:
            self._say(str(self))
        self._release()

    def _stop_watching(self) -> None:
        if self._window is not None:
            self._window.close()
        if self._audit is not None:
            self._audit.abandon()
        self._window = self._audit = None

    def _release(self) -> None:
        """Only the report is kept, for a script that holds on to the check."""
        self.finished = True
        self._edits.undo()
        self._stop_watching()
        self._job = self._ledger = self._judge = self._standing = None
        _running.discard(self)

    def __del__(self) -> None:
        """The engine is gone, and its model may live on."""
        self._stop_watching()

    def _give_up(self, reason: str) -> None:
        self.report.reason = reason
        if self.report.steps:
            self.report.note(f"the steps after step {self.report.steps[-1]}: {reason}")
        self._release()
        if self._checkers.is_first_to_speak():
            log.say(f"check: {self}")

    def _say(self, message: str) -> None:
        if self._checkers.speaks:
            log.say(f"check: {message}")

    def _around_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        job, ledger = self._job, self._ledger
        assert job is not None and ledger is not None
        step = functools.partial(original, *args, **kwargs)
        is_checked = len(self.report.steps) < self._due or self._is_sampled(job.steps_taken + 1) or self._skipped
        result = self._take_checked(step, job, ledger) if is_checked or self._doubted else step()
        if self._window is None and not self.finished and self._is_sampled(job.steps_taken + 1):
            self._window = Window(job, ledger, at_step_start=True)
        self._go_deep_if_due(job)
        return result

    def _go_deep_if_due(self, job: Job) -> None:
        """For the next step, until one has counted."""
        depth = self.report.depth
        if self.options.deep and self._window is not None and (depth is None or depth.reason == BUSY):
            self._deep_steps += 1
            self._window.go_deep(job, f"{self.key}/deep {self._deep_steps}", has_waited=depth is not None)

    def _is_sampled(self, number: int) -> bool:
        return self.options.every is not None and number % self.options.every == 0

    def _take_checked(self, step: Callable[[], Any], job: Job, ledger: Ledger) -> Any:
        if self._window is not None:
            self._window.end_passes()
        try:
            self._checkers.roll_call()
            if self._judge is None:
                with self._checkers.together():
                    self._judge = Judge(ledger, self._checkers, self.options)
        except Abandoned as abandoned:
            self._give_up(str(abandoned))
        if (judge := self._judge) is None:
            return step()
        stops = functools.partial(self._stops, job) if self.options.raises or ledger.may_stop else None
        checked, was_judged = CheckedStep(job, ledger, judge, self._checkers, stops), False
        try:
            result = checked.take(step)
            try:
                was_judged = self._record(checked.judgement(), job, ledger, judge)
            except Abandoned as abandoned:
                self._give_up(str(abandoned))
            return result
        finally:
            if self._window is not None:
                self._window.turn_page(was_judged)

    def _stops(self, job: Job, judgement: Judgement) -> bool:
        if self._standing is not None:
            self._stop = certain_stop(judgement, job, self._standing, self._checkers)
        return self._stop is not None or bool(self.options.raises and judgement.findings)

    def _record(self, judgement: Judgement, job: Job, ledger: Ledger, judge: Judge) -> bool:
        """Returns whether the step counts."""
        report, known = self.report, len(self.findings)
        with self._checkers.together():
            if judgement.doubt == NOTHING_ARRIVED and self._audit is not None:
                judgement.add(self._audit.lost(judgement.number, ledger.layout, judge.catalogue, self._checkers))
                if judgement.findings:
                    judgement.doubt = ""
            if judgement.counts:
                judge.enter(judgement, report)
                self._follow_audit(judgement, ledger, judge)
                if self.options.every:
                    job.monitor(judgement.worst_error)
        if not judgement.counts:
            self._pass_over(judgement)
            return False
        self._skipped = self._doubted = 0
        news = report.findings[known:]
        if self._stop is not None or (news and self.options.raises):
            self._release()
            raise self._stop.error(str(self)) if self._stop else MismatchError(str(self))
        self._tell(news)
        if len(report.steps) >= self._due:
            ledger.may_stop = False
            if self.options.every != 1:
                self._stop_watching() if self.options.every else self._release()
        return True

    def _follow_audit(self, judgement: Judgement, ledger: Ledger, judge: Judge) -> None:
        if judgement.audit_is_clear:  # on every rank, so no collective is needed to merge it
            self._audit = None
        if self._audit is not None:
            ledger.audit_is_clear = self._audit.finish_if_all_train()
            if len(self.report.steps) == self._audit.steps:
                self._audit.merge_into(self.report, ledger.layout, judge.catalogue, self._checkers)
                self._audit = None

    def _pass_over(self, judgement: Judgement) -> None:
        self._skipped += judgement.skipped
        self._doubted += not judgement.skipped
        reason = judgement.doubt or "the optimizer has skipped every step, as it does after an overflow"
        if judgement.doubt and not judgement.is_final:
            self.report.note(f"step {judgement.number}: {reason}")
        if not self.report.steps:
            self.report.reason = reason
        if judgement.is_final or self._skipped >= MOST_SKIPPED_STEPS or self._doubted >= MOST_DOUBTED_STEPS:
            self._give_up(reason)

    def _tell(self, news: list[Mismatch]) -> None:
        """Log each new fault at once. Without a fault, log one report after the first steps."""
        report, kinds = self.report, frozenset(words.kind_of(finding) for finding in news)
        is_due = len(report.steps) == self._due
        if kinds and kinds not in self._said:
            self._said.add(kinds)
            self._say("\n  ".join(words.mismatch(news, report)))
        if is_due and not report.findings:
            self._say(str(self))
        elif is_due and report.audit_findings:
            self._say("\n  ".join(words.audit(report)))


@atexit.register
def tell_of_short_jobs() -> None:
    for check in list(_running):
        check._job_ended()
