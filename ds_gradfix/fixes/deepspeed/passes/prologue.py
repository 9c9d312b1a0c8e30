"""Run an engine's prologue once, ahead of a pass. Stock runs it from the output hooks: never, once or several times."""

from __future__ import annotations

import contextlib
from typing import Iterator, Sequence

from ....views.engine import Engine
from .record import Origin, Pass, passes_of


def leave_backward(engine: Engine) -> None:
    """DeepSpeed counts the passes that have begun, and would take the next one for a part of this one."""
    getattr(engine.optimizer, "exit_backward", bool)()


@contextlib.contextmanager
def prologues_first(engines: Sequence[Engine], is_direct: bool) -> Iterator[None]:
    """The caller ends the pass, unless it raises."""
    for engine in engines:
        # Where DeepSpeed does not support direct calls the flag stays down, and the prologue says so.
        engine._running_engine_backward = not is_direct or engine._support_torch_style_backward
    begun: list[tuple[Engine, Pass]] = []
    try:
        for engine in reversed(engines):
            engine._backward_prologue()
            running = passes_of(engine).running or Pass(Origin.DIRECT)  # a step may claim a pass that has ended
            running.has_prologue = True
            begun.append((engine, running))
            # A gradient's hook would queue a callback to end the pass, which compiled autograd refuses.
            if (hooks := getattr(engine.optimizer, "_backward_hook_state", None)) is not None:
                hooks.post_backward_callback_queued = True
        yield
    except BaseException:
        for engine, _ in begun:
            leave_backward(engine)
        for engine in engines:
            engine._running_engine_backward = False
        raise
    finally:
        for _, running in begun:
            running.has_prologue = False


@contextlib.contextmanager
def as_engine_backward(engines: Sequence[Engine]) -> Iterator[None]:
    """Put a direct pass between the engines' prologues and epilogues."""
    for engine in engines:
        engine._scale_wrt_gas = True  # an earlier `engine.backward` may have left the hooks off
    with prologues_first(engines, is_direct=True):
        yield
    for engine in engines:
        engine._running_engine_backward = False
    for engine in engines:
        engine._backward_post_hook()
