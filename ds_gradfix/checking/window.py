"""A run of steps during which the check's hooks are on the job."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..registry import Edits
from .checkers import Abandoned, Checkers
from .graphs import GRAPHS, UNSEEN
from .hooks import Hooks, ObserverEdits
from .job import Job
from .judging.evidence import read_weights
from .judging.step import Judge, Judgement
from .ledger import Ledger
from .ledger.consumed import read_finite


class Window:
    def __init__(self, job: Job, ledger: Ledger, at_step_start: bool) -> None:
        self._hooks, self._edits = Hooks(ledger.doubts), ObserverEdits()
        self._input_hooks, self._ledger = self._hooks.child(), ledger
        self._unseen, self._deep_edits = GRAPHS.unseen, Edits()
        with ledger.doubts:
            ledger.turn_page()
            ledger.produced.attach(self._hooks)
            job.follow_backward(ledger, self._hooks, self._edits, at_step_start)
            if not at_step_start:
                ledger.inputs.watch(job.roots(), job.reader(), self._input_hooks)

    def go_deep(self, job: Job, key: str, has_waited: bool) -> None:
        """Until `end_passes`. `key` is the same on all ranks, and differs from step to step."""
        with self._ledger.doubts:
            from .deep.tracer import Tracer

            tracer = Tracer(self._ledger.layout, job.sharing(), key, has_waited)
            self._deep_edits.on_undo(tracer.stop)
            self._ledger.trace = tracer.trace

    def end_passes(self) -> None:
        """As an optimizer step begins."""
        self._deep_edits.undo()
        if self._unseen != GRAPHS.unseen:
            self._ledger.doubts.add(UNSEEN)

    def turn_page(self, was_judged: bool) -> None:
        self._unseen = GRAPHS.unseen
        self._ledger.turn_page()
        if was_judged:
            self._input_hooks.remove()
            self._ledger.inputs.forget()

    def close(self) -> None:
        self._deep_edits.undo()
        self._hooks.remove()
        self._edits.undo()


class _Stopped(Exception):
    pass


class CheckedStep:
    """One optimizer step and its judgement. All ranks go through the same exchanges, in the step or after it.

    `stops` says whether a judgement ends the job. If it is given, the step is judged before its update, and the
    update is then left out where that is possible.
    """

    def __init__(
        self, job: Job, ledger: Ledger, judge: Judge, checkers: Checkers, stops: Callable[[Judgement], bool] | None
    ) -> None:
        self._job, self._ledger, self._judge, self._checkers, self._stops = job, ledger, judge, checkers, stops
        self._awaits_preview = ledger.may_stop and judge.steps_in_parts
        self._judgement: Judgement | None = None
        self._abandoned: Abandoned | None = None
        self._is_stopped = False
        self._weights = torch.empty(0)
        self._reads_before = stops is not None or ledger.layout.drops_frozen or judge.compares_copies
        with ledger.doubts:
            self._rules = job.rules()
            ledger.note_held_gradients()
            # With no master or tensor-parallel copies, only replicas can differ, and the update leaves them so.
            if self._reads_before:
                self._weights = weights = read_weights(ledger, after_update=False)
            if (
                ledger.layout.drops_frozen
            ):  # there is a master copy, which may yet take over what the script has written
                ledger.consumed.before_first_step = lambda: weights[1].copy_(
                    read_finite(ledger.samples, ledger.masters())
                )

    def take(self, step: Callable[[], Any]) -> Any:
        """Raises only what the step itself raises."""
        if self._ledger.doubts.failure:
            return step()
        try:
            with self._job.updating(self._ledger, bool(self._rules.clip), self._on_ready):
                return step()
        except _Stopped:
            return None

    def _on_ready(self, is_whole: bool) -> None:
        if self._stops is not None and self._abandoned is None:
            try:
                self._judge_before_update(self._stops, is_whole)
            except Abandoned as abandoned:
                self._abandoned = abandoned
            if self._is_stopped:
                raise _Stopped

    def _judge_before_update(self, stops: Callable[[Judgement], bool], is_whole: bool) -> None:
        """ZeRO updates its first parameter group before the others' gradients are ready. That group gets a preview."""
        previews, self._awaits_preview = [True] * self._awaits_preview, False
        for is_preview in previews + [False] * (is_whole and self._judgement is None):
            if not self._is_stopped:
                with self._checkers.together():
                    self._ledger.doubts.raise_any_failure()
                    judgement = self._judge.judge(self._weights, self._rules, is_preview)
                    self._is_stopped = stops(judgement)
                self._judgement = judgement if self._is_stopped or not is_preview else None

    def judgement(self) -> Judgement:
        """After `take`. Raises `Abandoned`."""
        if self._abandoned is not None:
            raise self._abandoned
        if self._stops is not None:
            self._judge_before_update(self._stops, is_whole=True)  # other ranks may have been ready before their update
        if self._judgement is not None and (self._is_stopped or not self._judgement.counts):
            return self._judgement
        with self._checkers.together():
            self._ledger.doubts.raise_any_failure()
            updated = read_weights(self._ledger, after_update=True)
            if self._judgement is None:
                weights = torch.cat([self._weights if self._reads_before else updated, updated])
                self._judgement = self._judge.judge(weights, self._rules)
            else:
                self._judge.add_update(self._judgement, updated)
        return self._judgement
