"""Run a direct backward pass between the engines' prologues and epilogues."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from .....views.engine import Engine
from ..prologue import after_one_prologue


def as_engine_backward(engines: Sequence[Engine], run: Callable[[], Any]) -> None:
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
        engine._backward_post_hook()
