"""Choose, for one backward pass, which of DeepSpeed's output hooks divide by the accumulation steps."""

from __future__ import annotations

from typing import Any, Callable, Container

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.utils import OutputBackwardHookManager

from ...registry import Edits
from ...registry.shape import expect
from ._output_graph import Mark
from ._shared_edits import SharedEdits

# Not thread-local: on a GPU, autograd calls the hooks from threads of its own.
_in_force: list[Division] = []


class Division:
    """While entered, of the hooks that would divide by `steps`, only those in `hooks` do."""

    def __init__(self, engines: Container[Any], steps: int, hooks: Container[Mark] = ()) -> None:
        self.engines, self.steps, self.hooks = engines, steps, hooks

    def __enter__(self) -> None:
        _in_force.append(self)

    def __exit__(self, *error: Any) -> None:
        _in_force.remove(self)


def _is_muted(mark: Mark) -> bool:
    divisions = _in_force[:]
    if not divisions:
        return False
    # An engine that feeds another takes part in that one's pass, unless it has its own on another thread.
    division = divisions[-1]
    for candidate in divisions:
        if mark.engine in candidate.engines:
            division = candidate
    return mark not in division.hooks and mark.engine.gradient_accumulation_steps() == division.steps


def engine_of(manager: Any) -> Any:
    """The engine whose outputs this manager hooks, or None if someone else is using the class."""
    owner = getattr(manager.preprocess_per_tensor_fn, "__self__", None)
    return owner if isinstance(owner, DeepSpeedEngine) else None


def _make_mutable_hook(original: Callable[..., Any], manager: Any, tensor: Any) -> Any:
    hook, engine = original(manager, tensor), engine_of(manager)
    if engine is None:
        return hook
    mark = Mark(engine, tensor)

    def mutable_hook(grad: Any) -> Any:
        if grad is None or not _is_muted(mark):
            return hook(grad)
        first, manager.preprocess_done = not manager.preprocess_done, True
        if first:
            manager.preprocess_once_fn()
        return grad

    return mutable_hook


def expect_output_hooks() -> None:
    expect(DeepSpeedEngine, "forward", uses=["register_output_backward_hooks", "_backward_prologue_per_tensor"])
    expect(
        OutputBackwardHookManager,
        "_make_backward_hook",
        takes=["tensor"],
        uses=["preprocess_done", "preprocess_once_fn", "preprocess_per_tensor_fn"],
    )


def _install(edits: Edits) -> None:
    expect_output_hooks()
    edits.wrap(OutputBackwardHookManager, "_make_backward_hook", _make_mutable_hook)


MUTABLE_HOOKS = SharedEdits(_install)
