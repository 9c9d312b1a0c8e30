"""Give a direct `loss.backward()` the division, prologue and epilogue of `engine.backward(loss)`."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import torch

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.engine import Engine, OutputHookManager, engine_of
from ..output_hooks.division import Division
from ..output_hooks.graph import Reach, reach_of
from ..output_hooks.miscount import report_miscount
from . import PATCH
from .passes import as_engine_backward, can_wait
from .unaided import UNAIDED


class _Known:
    """An engine that a direct pass may reach."""

    def __init__(self, engine: Engine) -> None:
        self.engine: Callable[[], Engine | None] = weakref.ref(engine)
        self.forward_step: int | None = None  # the micro-step of its last forward pass
        _known[:] = [*(known for known in _known if known.engine() is not None), self]

    def forget(self) -> None:
        self.engine = lambda: None


_known: list[_Known] = []  # oldest first; a WeakSet is slow to iterate
_KNOWN = Field(PATCH.id, _Known, close=_Known.forget)


def note_engine(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    _KNOWN.of(engine)


def note_forward(original: Original, manager: OutputHookManager, outputs: Any) -> Any:
    engine = engine_of(manager)
    if engine is not None and torch.is_grad_enabled():
        _KNOWN.of(engine).forward_step = engine.micro_steps
    return original(manager, outputs)


def backward(original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
    """In place of `torch.autograd.backward`. A pass that reaches no engine goes through unchanged."""
    if not _may_be_direct():
        return original(tensors, grad_tensors, *args, **kwargs)
    roots = _as_list(tensors)
    reach = reach_of(root for root in roots if hasattr(root, "output_nr"))  # torch reports the others
    bypassed = _engines_bypassed(reach)
    hooked = [mark.engine for mark in reach.hooks if not mark.engine.pipeline_parallelism]
    engines = list(dict.fromkeys(hooked + bypassed))
    inputs = kwargs.get("inputs")
    if inputs is not None:
        kwargs["inputs"] = _as_list(inputs.values() if isinstance(inputs, dict) else inputs)
        leaves = set(map(id, kwargs["inputs"]))
        engines = [engine for engine in engines if not leaves.isdisjoint(map(id, engine.module.parameters()))]
    for engine in [each for each in engines if each not in hooked and not each._support_torch_style_backward]:
        UNAIDED.of(engine)
        engines.remove(engine)
        bypassed.remove(engine)
    if not engines:
        return original(roots, grad_tensors, *args, **kwargs)

    all_steps = {engine.gradient_accumulation_steps() for engine in engines}
    steps = max(all_steps)
    division = Division(engines, steps, reach.hooks)
    if steps > 1 and (bypassed or not reach.hooks_should_divide()):
        if len(all_steps) > 1:
            raise GradfixError(
                f"this backward pass reaches engines whose gradient_accumulation_steps differ ({sorted(all_steps)}), "
                "and cannot divide each gradient once: give them the same value, or run one backward pass for each"
            )
        division, grad_tensors = Division(engines, steps), _divided_gradients(roots, grad_tensors, steps)
    run = functools.partial(original, roots, grad_tensors, *args, **kwargs)
    with division:
        as_engine_backward(engines, run, [each for each in bypassed if each not in hooked and can_wait(each)])
    if any(engine not in hooked and not can_wait(engine) for engine in bypassed):
        PATCH.changed_results("a backward pass that met none of the engine's outputs was not reduced")
    elif steps > 1:
        report_miscount(PATCH, reach, division)
    return None


def let_another_engines_pass_through(original: Original, engine: Engine) -> Any:
    """Without ZeRO, DeepSpeed takes it for a direct call, and refuses it."""
    if engine._support_torch_style_backward or engine._running_engine_backward or engine.pipeline_parallelism:
        return original(engine)
    if not any(other._running_engine_backward for known in _known if (other := known.engine()) is not None):
        return original(engine)
    PATCH.acted()
    UNAIDED.of(engine)
    return None


def _may_be_direct() -> bool:
    """Not if an engine drives the pass, or if it is nested in another, as a reentrant checkpoint's is."""
    found = False
    for known in _known:
        engine = known.engine()
        if engine is None:
            continue
        if engine._running_engine_backward:
            return False
        found = found or not engine.pipeline_parallelism
    return found and torch._C._current_graph_task_id() == -1


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, torch.Tensor) or hasattr(value, "node") else list(value)


def _engines_bypassed(reach: Reach) -> list[Engine]:
    """The engines with a parameter that the gradient reaches without passing a hook."""
    leaves, owners = set(map(id, reach.leaves)), []
    for known in _known[::-1]:
        engine = known.engine()
        if engine is None or not leaves:
            continue
        # Without ZeRO, or in evaluation, calling the bare module is ordinary PyTorch and none of the engine's business.
        training = engine._support_torch_style_backward and engine.module.training
        if engine.pipeline_parallelism or not (training or known.forward_step == engine.micro_steps):
            continue
        owned = leaves.intersection(map(id, engine.module.parameters()))
        if owned:
            leaves -= owned
            owners.append(engine)
    return owners


def _divided_gradients(roots: Sequence[Any], grad_tensors: Any, steps: int) -> list[Any]:
    def divided(root: Any, given: Any) -> Any:
        if given is None and isinstance(root, torch.Tensor) and root.numel() == 1:
            given = torch.ones_like(root)
        return None if given is None else given / steps

    gradients = [None] * len(roots) if grad_tensors is None else _as_list(grad_tensors)
    return [*map(divided, roots, gradients), *gradients[len(roots) :]]
