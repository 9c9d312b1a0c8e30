"""From 0.18.3, hooks on a model's outputs begin a pass and divide by the accumulation steps. Let each pass decide."""

from __future__ import annotations

from typing import Any

import torch

from ....containers import found_in
from ....registry import Original
from ....views.engine import OutputHookManager, engine_of
from ....views.graph import is_a_query
from . import events
from .graph import Mark, mark_unhooked
from .record import passes_of


def note_forward(original: Original, manager: OutputHookManager, outputs: Any) -> Any:
    engine, result = engine_of(manager), original(manager, outputs)
    if engine is not None and torch.is_grad_enabled():
        passes_of(engine).last_forward = engine.micro_steps
        if not manager.hook_handles:
            for tensor in found_in(outputs, torch.Tensor) or found_in(getattr(outputs, "__dict__", None), torch.Tensor):
                if tensor.grad_fn is not None:
                    mark_unhooked(engine, tensor)
    return result


def make_hook(original: Original, manager: OutputHookManager, tensor: torch.Tensor) -> Any:
    stock_hook, engine = original(manager, tensor), engine_of(manager)
    if engine is None:
        return stock_hook
    mark = Mark(engine, tensor)

    def hook(grad: torch.Tensor | None) -> Any:
        if not engine._running_engine_backward and (listeners := events.query_let_through.of(engine)) and is_a_query():
            for listen in listeners:
                listen(engine)
            return grad
        running = passes_of(engine).running
        if grad is None or running is None or running.division is None or not running.division.mutes(mark):
            return stock_hook(grad)
        is_first, manager.preprocess_done = not manager.preprocess_done, True
        if is_first:
            manager.preprocess_once_fn()
        return grad

    return hook
