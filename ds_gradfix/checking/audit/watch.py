"""One audit: gather each step's evidence, decide when there is enough, and report."""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import sys
import weakref
from typing import Any, Callable

import torch

from ... import log
from ..graphs import GRAPHS, UNSEEN
from ..hooks import Hooks, ObserverEdits
from ..ledger.doubts import Doubts
from . import frameworks
from .cuts import Cuts
from .findings import NO_GRADIENT, NON_FINITE, ONLY_ZEROS, Finding, counted, lines
from .frameworks import StepFacts
from .gradients import Gradients

MOST_SKIPPED_STEPS = 50  # in a row: enough for a loss scale to fall from 2**32 to 1
MOST_EXTRA_STEPS = 50  # of waiting for zero-initialised weights to move
MOST_PASSES = 10_000  # forward passes in which no step ends
_running: dict[tuple[int, ...], Audit] = {}


def start(model: Any, steps: int) -> Audit:
    roots = frameworks.roots_of(model)
    key = tuple(map(id, roots.values()))
    if key not in _running:
        _running[key] = Audit(model, roots, steps)
    return _running[key]


class Audit:
    """`findings` fills as verdicts are reached, and is complete once `finished`. Also a context manager."""

    def __init__(self, model: Any, roots: dict[str, torch.nn.Module], steps: int, doubts: Doubts | None = None) -> None:
        """With a check's `doubts` it logs nothing, and does not guess the end of a step from cleared gradients."""
        in_check, self._guard = doubts is not None, doubts or contextlib.nullcontext()
        self._say: Callable[[str], None] = (lambda _: None) if in_check else log.say
        self.findings: list[Finding] = []
        self.finished = False
        self._key, self._wanted = tuple(map(id, roots.values())), steps
        self._model = model[-1] if isinstance(model, (list, tuple)) else model
        self._hooks, self._edits = Hooks(doubts), ObserverEdits()
        self._unseen = GRAPHS.unseen
        self._gradients, self._cuts = Gradients(roots, self._hooks), Cuts(roots, self._hooks)
        self._zero_weights = self._gradients.zero_weights()
        self._reached: set[str] = set()
        self._nonzero: set[str] = set()
        self._steps = self._settled_steps = self._skipped_steps = self._passes = 0
        self._on_engine = frameworks.is_engine(self._model)
        self._told_of_steps = self._on_engine or in_check
        self._locate()
        for root in roots.values():
            self._hooks.before_forward(root, self._before_forward)
        if self._on_engine:
            frameworks.follow_engine(self._model, self._edits, self._guarded(self._end_step))
        else:
            frameworks.follow_megatron(self._model, self._edits, self._guarded(self._end_step_if_begun))
            frameworks.follow_optimizers(self._edits, self._guarded(self._optimizer_stepped))
        if not in_check:
            atexit.register(self._at_exit)

    def _guarded(self, method: Callable[..., None]) -> Callable[..., None]:
        """Also weak, so that a hook on all optimizers keeps no model alive."""
        reference, guard = weakref.WeakMethod(method), self._guard

        def call(*args: Any) -> None:
            with guard:
                if alive := reference():
                    alive(*args)

        return call

    def finish(self) -> list[Finding]:
        """End the audit now, if it has not ended, and judge what it has seen."""
        self._end_if_blind()
        if not self.finished and (self._gradients.arrived or not self._steps):
            self._end_step_if_begun(StepFacts())
        if not self.finished:
            if not self._steps:
                self._say(f"audit, rank {self._rank}: ended before it had seen a training step, so nothing was checked")
            self._conclude(judge_zeros=self._settled_steps > 0)
        return self.findings

    def has_seen_all_train(self) -> bool:
        return self._nonzero.issuperset(self._gradients.parameters)

    def is_lost_in_checkpoint(self, parameter: str) -> bool:
        """Whether its module ran only in reentrant checkpoints whose inputs need no gradient, which nobody intends."""
        return self._cuts.is_lost_in_checkpoint(parameter)

    def __enter__(self) -> Audit:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            self.finish()
        else:  # a step that was cut short proves nothing
            self.detach()

    def _at_exit(self) -> None:
        self.__exit__(getattr(sys, "last_type", None))

    def _locate(self) -> None:
        self._rank, self._stage = log.rank(), frameworks.stage_of(self._model)

    def _end_if_blind(self) -> None:
        """No hook sees a gradient that a CUDA graph makes, so its parameter would look untrained."""
        if not self.finished and self._unseen != GRAPHS.unseen:
            self._say(f"audit, rank {self._rank}: ended after {counted(self._steps, 'step')}, because {UNSEEN}")
            self.detach()

    def _before_forward(self, *_: Any) -> None:
        if not self._told_of_steps and self._gradients.were_cleared():
            self._end_step(StepFacts())
        self._passes += 1
        if self._passes > MOST_PASSES:
            self.finish()
        if not self.finished and torch.is_grad_enabled():
            self._gradients.refresh()

    def _optimizer_stepped(self, optimizer: Any, step: StepFacts) -> None:
        # An optimizer that steps on copies of the weights is known only by the gradients that came before.
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        ours = self._gradients.parameters.values()
        if self._gradients.arrived or any(id(each) in held or hasattr(each, "main_grad") for each in ours):
            self._end_step_if_begun(step)

    def _end_step_if_begun(self, step: StepFacts) -> None:
        """Several optimizers may share one step."""
        if self._gradients.arrived or self._cuts.ran_with_autograd:
            self._told_of_steps = True
            self._end_step(step)

    def _end_step(self, step: StepFacts) -> None:
        self._end_if_blind()
        if self.finished:
            return
        # GradScaler skips a step by not taking it, so its gradients are mixed up with those of the next.
        peaks = self._gradients.take(forgive_overflow=self._cuts.saw_fp16 and not self._on_engine)
        self._cuts.end_step()
        self._passes = 0
        self._locate()
        broken = {name for name, value in peaks.items() if not math.isfinite(value)}
        skipped = self._cuts.saw_fp16 and bool(broken) if step.skipped is None else step.skipped
        self._skipped_steps = self._skipped_steps + 1 if skipped else 0
        if step.raised or self._skipped_steps >= MOST_SKIPPED_STEPS:
            self._report(NON_FINITE, broken, max(self._skipped_steps, 1))
            self.detach()
        elif not skipped:
            self._count(peaks, broken, step.moves_weights)

    def _count(self, peaks: dict[str, float], broken: set[str], moves_weights: bool) -> None:
        self._steps += 1
        self._reached.update(peaks)
        self._nonzero.update(name for name, value in peaks.items() if value)
        # A weight that starts at zero, like LoRA's B, holds back the gradients behind it until it has moved.
        waking = not moves_weights or any(peaks.get(name) for name in self._zero_weights)
        self._settled_steps = 0 if waking else self._settled_steps + 1
        self._zero_weights = self._gradients.zero_weights()
        if not any(finding.problem == NON_FINITE for finding in self.findings):  # after that, everything is NaN
            self._report(NON_FINITE, broken, self._steps)
        if self._steps == self._wanted:
            self._report_unreached()
        settled = self._settled_steps >= self._wanted
        if self._steps >= self._wanted and (
            settled or self._reached <= self._nonzero or self._steps >= self._wanted + MOST_EXTRA_STEPS
        ):
            self._conclude(judge_zeros=settled)

    def _conclude(self, judge_zeros: bool) -> None:
        if 0 < self._steps < self._wanted:
            self._report_unreached()
        if judge_zeros:
            self._report(ONLY_ZEROS, self._reached - self._nonzero, self._steps)
        if self._steps and not self.findings:
            logging.getLogger("ds_gradfix").info("[ds_gradfix] audit, rank %d: nothing found", self._rank)
        self.detach()

    def _report_unreached(self) -> None:
        self._report(NO_GRADIENT, set(self._gradients.parameters) - self._reached, self._steps)

    def _report(self, problem: str, names: set[str], steps: int) -> None:
        causes = self._cuts.explain(names) if problem == NO_GRADIENT else {}
        found = [
            Finding(name, problem, self._rank, self._stage, *causes.get(name, (None, "")))
            for name, parameter in self._gradients.parameters.items()
            if name in names and parameter.requires_grad
        ]
        self.findings += found
        for line in lines(found, steps):
            self._say(line)

    def detach(self) -> None:
        if not self.finished:
            self.finished = True
            self._hooks.remove()
            self._cuts.end_step()
            self._edits.undo()
            atexit.unregister(self._at_exit)
            if _running.get(self._key) is self:
                del _running[self._key]
