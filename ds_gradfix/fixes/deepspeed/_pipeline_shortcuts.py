"""Work that a pipeline step can skip, or do sooner, without changing a bit of its result."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any, Callable, Iterator

import torch
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine

from ...registry import Edits, shape

_PLAIN = frozenset({type(None), bool, int, float, list, tuple, MethodType, torch.Tensor})


class _Replay:
    """A schedule whose instructions have been worked out already."""

    def __init__(self, original: Any, sends_first: bool) -> None:
        self._original, self._steps = original, [list(step) for step in original]
        for step in self._steps if sends_first else ():
            if list(map(type, step[:2])) == [schedule.RecvGrad, schedule.SendActivation]:
                step[:2] = step[1], step[0]

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self._steps)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


def replayed(engine: Any, pipe_schedule: Any) -> Any:
    """DeepSpeed's own training schedule is the same at every step. Any other schedule is returned as it is."""
    if type(pipe_schedule) is not schedule.TrainSchedule:
        return pipe_schedule
    methods = [method for method in vars(schedule.TrainSchedule).values() if callable(method)]
    key = pipe_schedule.micro_batches, pipe_schedule.stages, pipe_schedule.stage_id, methods
    known, replay = vars(engine).get("_gradfix_replay", (None, None))
    if known != key:
        is_stock = not any(shape.outsider(method, "deepspeed") for method in methods)
        # On the CPU a send does not wait for its receive, so the next stage need not wait for this one's gradients.
        replay = _Replay(pipe_schedule, sends_first=engine.device.type == "cpu") if is_stock else None
        engine._gradfix_replay = key, replay
    return pipe_schedule if replay is None else replay


@functools.lru_cache(maxsize=64)
def _is_foreign(instruction: Any) -> bool:
    return shape.outsider(instruction, "deepspeed") is not None


def may_read_sent_outputs(engine: Any, steps: Any) -> bool:
    """DeepSpeed's own training needs only the graph of an output that it has sent. Other code may need its values."""
    is_stock = type(engine) is PipelineEngine and isinstance(steps, _Replay)
    return not is_stock or any(map(_is_foreign, engine._INSTRUCTION_MAP.values()))


def _unless_alone(original: Callable[..., None], engine: Any, grads: Any, *args: Any, **kwargs: Any) -> None:
    """With one replica, DeepSpeed copies every gradient out and back around an all-reduce that does nothing."""
    is_alone = engine.mpu.get_data_parallel_world_size() == 1 and engine.gradient_predivide_factor() == 1
    dtype = engine.communication_data_type  # a narrower one rounds them
    if not (is_alone and all(isinstance(grad, torch.Tensor) and grad.dtype == dtype for grad in grads)):
        original(engine, grads, *args, **kwargs)


def _set_attribute(engine: Any, name: str, value: Any) -> None:
    """The engine sets twenty plain attributes a micro-batch, and `nn.Module` searches its tables for each."""
    attributes = engine.__dict__
    if type(value) in _PLAIN and name in attributes:
        attributes[name] = value
    else:
        super(PipelineEngine, engine).__setattr__(name, value)


def install_shortcuts(edits: Edits) -> None:
    if shape.parameters(getattr(PipelineEngine, "_reduce_non_expert_gradients", None))[:2] == ["self", "grads"]:
        edits.wrap(PipelineEngine, "_reduce_non_expert_gradients", _unless_alone)
    if PipelineEngine.__setattr__ is torch.nn.Module.__setattr__:
        edits.set(PipelineEngine, "__setattr__", _set_attribute)
