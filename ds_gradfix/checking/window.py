"""A run of steps during which the check's hooks are on the job."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .graphs import GRAPHS, UNSEEN
from .hooks import Hooks, ObserverEdits
from .job import Job
from .judging.evidence import read_weights
from .judging.step import Judge, Judgement
from .ledger import Ledger
from .ledger.consumed import read_finite


class Window:
    def __init__(self, job: Job, ledger: Ledger, at_step_start: bool) -> None:
        self._job, self._ledger = job, ledger
        self._hooks, self._edits = Hooks(), ObserverEdits()
        self._unseen = GRAPHS.unseen
        ledger.turn_page()
        with ledger.doubts:
            ledger.produced.attach(self._hooks)
            job.follow_backward(ledger, self._hooks, self._edits, at_step_start)
        self._failures = list(ledger.doubts.failures)

    def close(self) -> None:
        self._hooks.remove()
        self._edits.undo()

    def take_step(self, step: Callable[[], Any], judge: Judge, stops_early: bool) -> tuple[Any, Judgement]:
        """The step's result and its judgement. With `stops_early`, a wrong update is left out if possible."""
        ledger, rules = self._ledger, self._job.rules()
        for failure in self._failures:  # hooks may be missing
            ledger.doubts.add(failure)
        if self._unseen != GRAPHS.unseen:
            ledger.doubts.add(UNSEEN)
        # With no master or tensor-parallel copies, only replicas can differ, and the update leaves them so.
        reads_before = stops_early or ledger.layout.drops_frozen or judge.compares_copies
        weights = read_weights(ledger, after_update=False) if reads_before else torch.empty(0)
        if ledger.layout.drops_frozen:  # there is a master copy, which may yet take over what the script has written
            ledger.consumed.before_first_step = lambda: weights[1].copy_(read_finite(ledger.samples, ledger.masters()))
        early: Judgement | None = None

        def on_ready() -> None:
            nonlocal early
            if stops_early and early is None:
                early = judge.judge(weights, rules)
                if early.findings:
                    raise _Stopped(early)

        try:
            with self._job.updating(ledger, bool(rules.clip), on_ready):
                result = step()
            updated = read_weights(ledger, after_update=True)
            if not stops_early:
                return result, judge.judge(torch.cat([weights if reads_before else updated, updated]), rules)
            early = early or judge.judge(weights, rules)  # other ranks may have been ready before their update
            if early.counts:
                judge.add_update(early, updated)
            return result, early
        except _Stopped as stopped:
            return None, stopped.args[0]
        finally:
            self._unseen = GRAPHS.unseen
            ledger.turn_page()


class _Stopped(Exception):
    pass
