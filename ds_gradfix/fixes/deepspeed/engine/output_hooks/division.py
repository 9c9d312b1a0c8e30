"""Choose, for one backward pass, which of DeepSpeed's output hooks divide by the accumulation steps."""

from __future__ import annotations

import weakref
from typing import Any, Container

from .....registry import Original
from .....views.engine import Engine, OutputHookManager, engine_of
from .graph import Mark

# Not thread-local: on a GPU, autograd calls the hooks from threads of its own.
_in_force: list[Division] = []
# The engines that have put a dividing hook on an output.
accumulating: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


class Division:
    """While entered, only the hooks in `hooks` divide. With `alike_only`, so do those that have other `steps`."""

    def __init__(
        self, engines: Container[Engine], steps: int, hooks: Container[Mark] = (), alike_only: bool = False
    ) -> None:
        self.engines, self.steps, self.hooks, self.alike_only = engines, steps, hooks, alike_only
        self.muted: set[Mark] = set()  # the others that the pass has met

    def __enter__(self) -> Division:
        _in_force.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _in_force.remove(self)


def _mutes(mark: Mark) -> bool:
    divisions = _in_force[:]
    if not divisions:
        return False
    # An engine that feeds another takes part in that one's pass, unless it has its own on another thread.
    division = divisions[-1]
    for candidate in divisions:
        if mark.engine in candidate.engines:
            division = candidate
    steps = mark.engine.gradient_accumulation_steps()
    if mark in division.hooks or steps == 1 or (division.alike_only and steps != division.steps):
        return False
    division.muted.add(mark)
    return True


def make_mutable_hook(original: Original, manager: OutputHookManager, tensor: Any) -> Any:
    hook, engine = original(manager, tensor), engine_of(manager)
    if engine is None:
        return hook
    mark = Mark(engine, tensor)
    if id(engine) not in accumulating and engine.gradient_accumulation_steps() > 1:
        accumulating[id(engine)] = engine

    def mutable_hook(grad: Any) -> Any:
        if grad is None or not _mutes(mark):
            return hook(grad)
        first, manager.preprocess_done = not manager.preprocess_done, True
        if first:
            manager.preprocess_once_fn()
        return grad

    return mutable_hook
