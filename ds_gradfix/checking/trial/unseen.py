"""Notice a job that trains while the check sees no step. Its trial would otherwise run to the job's end."""

from __future__ import annotations

import collections
import contextlib
import time
from typing import Any, Callable, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...registry import Edits

FEW_STEPS, MANY_STEPS = 10, 100
WARM_UP_SECONDS = 20.0  # a script may fit something small, in up to MANY_STEPS, before it builds its engine
PASSES_FOR_A_STEP = 10  # at least; an engine may accumulate more
_FOLLOWED = "It follows the optimizers that an engine has set up, and get_megatron_optimizer's result, alone or chained"


class UnseenTraining:
    """`end` gets the reason, and does not return."""

    def __init__(self, end: Callable[[str], None]) -> None:
        self._end, self._edits = end, Edits()
        self._steps: collections.Counter[int] = collections.Counter()  # of each optimizer, since the last seen step
        self._first_step_at = 0.0
        self._passes, self._passes_for_a_step = 0, PASSES_FOR_A_STEP
        self._has_engine = self._is_in_seen_step = False

    def install(self) -> None:
        register_optimizer_step_post_hook(self._count_step)
        self._edits.wrap(torch.Tensor, "backward", self._count_pass)

    def engine_built(self, accumulation: int) -> None:
        self._has_engine, self._passes = True, 0
        self._passes_for_a_step = max(self._passes_for_a_step, accumulation)
        self._steps.clear()

    @contextlib.contextmanager
    def seen_step(self) -> Iterator[None]:
        self._edits.undo()
        self._steps.clear()
        self._is_in_seen_step = True
        try:
            yield
        finally:
            self._is_in_seen_step = False

    def _count_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_in_seen_step:
            return
        self._first_step_at = self._first_step_at or time.monotonic()
        self._steps[id(optimizer)] += 1
        steps = self._steps[id(optimizer)]
        is_warm_up = not self._has_engine and time.monotonic() < self._first_step_at + WARM_UP_SECONDS
        if steps >= (MANY_STEPS if is_warm_up else FEW_STEPS):
            self._end(f"the check did not see the job's last {steps} steps of {type(optimizer).__name__}. {_FOLLOWED}")

    def _count_pass(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a job that updates its weights by hand, or never."""
        if self._passes >= MANY_STEPS * self._passes_for_a_step:
            self._end(f"the check did not see a step in {self._passes} backward passes. {_FOLLOWED}")
        self._passes += 1
        return original(*args, **kwargs)
