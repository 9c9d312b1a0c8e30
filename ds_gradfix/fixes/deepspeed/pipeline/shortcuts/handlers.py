"""Each shortcut is taken only where the code that it skips, and the code that could notice, is DeepSpeed's own."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, NamedTuple

import deepspeed.runtime.pipe.engine as stock
import torch
from deepspeed.runtime.pipe.schedule import TrainSchedule

from .....registry import Field, Original, shape
from .....views.pipeline import PipelineEngine, PipeSchedule
from ..state import SENT_OUTPUTS_UNREAD
from . import PATCH


class _Replay:
    """A schedule whose instructions have been worked out already."""

    def __init__(self, original: PipeSchedule) -> None:
        self._original, self._steps = original, [list(step) for step in original]

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self._steps)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


class _Plan(NamedTuple):
    holds_for: tuple[Any, ...] = ()
    replay: _Replay | None = None
    sent_outputs_unread: bool = False


_PLAN = Field(PATCH.id, lambda engine: _Plan())


def _are_stock(functions: Iterable[Any]) -> bool:
    return not any(shape.outsider(function, "deepspeed") for function in functions)


def _plan_for(engine: PipelineEngine, schedule: PipeSchedule) -> _Plan:
    methods, instructions = [*filter(callable, vars(TrainSchedule).values())], [*engine._INSTRUCTION_MAP.values()]
    facts = schedule.micro_batches, schedule.stages, schedule.stage_id, methods, instructions
    if _PLAN.of(engine).holds_for != facts:
        replay = _Replay(schedule) if _are_stock(methods) else None
        # DeepSpeed's own training needs only the graph of an output that it has sent. Other code may need its values.
        unread = replay is not None and type(engine) is stock.PipelineEngine and _are_stock(instructions)
        _PLAN.set(engine, _Plan(facts, replay, unread))
    return _PLAN.of(engine)


def replay(original: Original, engine: PipelineEngine, pipe_schedule: PipeSchedule) -> Any:
    """DeepSpeed's own training schedule is the same at every step. Any other schedule runs as it is."""
    if type(pipe_schedule) is not TrainSchedule:
        return original(engine, pipe_schedule)
    plan = _plan_for(engine, pipe_schedule)
    SENT_OUTPUTS_UNREAD.set(engine, plan.sent_outputs_unread)
    try:
        return original(engine, plan.replay or pipe_schedule)
    finally:
        SENT_OUTPUTS_UNREAD.drop(engine)


def skip_the_copies(original: Original, engine: PipelineEngine, grads: list[Any], *args: Any, **kwargs: Any) -> None:
    """With one replica, DeepSpeed copies every gradient out and back around an all-reduce that does nothing."""
    dtype = engine.communication_data_type  # the copy would round gradients of a wider dtype
    are_unchanged = all(isinstance(grad, torch.Tensor) and grad.dtype == dtype for grad in grads)
    if not are_unchanged or engine.gradient_predivide_factor() != 1:
        original(engine, grads, *args, **kwargs)
