"""Run a direct backward pass between the engines' prologues and epilogues."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from .....registry import Field, Original
from .....views.engine import Engine
from ..prologue import after_one_prologue
from . import PATCH
from .unaided import refuse_if_kept

_UNREDUCED = Field(PATCH.id, lambda engine: False)


def can_wait(engine: Engine) -> bool:
    """Under ZeRO-1 a pass that meets no hook is ordinary PyTorch until the step: a rank may run and clear it alone."""
    settings = vars(engine.optimizer)
    if settings.get("partition_gradients") is not False:
        return False
    return not (settings["overlap_comm"] and engine.is_gradient_accumulation_boundary())


def as_engine_backward(engines: Sequence[Engine], run: Callable[[], Any], waiting: Sequence[Engine] = ()) -> None:
    """The engines in `waiting` leave their reduction to the next pass or the step."""
    for engine in engines:
        run = functools.partial(after_one_prologue, engine, run)
        engine._scale_wrt_gas = True  # an earlier `engine.backward` may have left the hooks off
        # Where DeepSpeed does not support direct calls the flag stays down, and the prologue says so.
        engine._running_engine_backward = engine._support_torch_style_backward
    try:
        run()
    finally:
        for engine in engines:
            engine._running_engine_backward = False
    for engine in engines:
        if engine in waiting:
            _end_without_reducing(engine)
        else:
            engine._backward_post_hook()


def _end_without_reducing(engine: Engine) -> None:
    reduces, engine.enable_backward_allreduce = engine.enable_backward_allreduce, False
    try:
        engine._backward_epilogue()
    finally:
        engine.enable_backward_allreduce = reduces
    _UNREDUCED.set(engine, True)


def note_reduction(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    refuse_if_kept(engine, will_reduce=True)
    _UNREDUCED.drop(engine)
    return original(engine, *args, **kwargs)


def reduce_before_step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    refuse_if_kept(engine, will_reduce=False)
    if _UNREDUCED.get(engine):
        _UNREDUCED.drop(engine)
        held = map(engine.optimizer.get_param_gradient_attribute, engine.optimizer.param_dict.values())
        if any(gradient is not None for gradient in held):
            PATCH.changed_results("a backward pass that met none of the engine's outputs was not reduced")
            as_engine_backward([engine], lambda: None)
    return original(engine, *args, **kwargs)
