"""Give a direct `loss.backward()` the division, prologue and epilogue of `engine.backward(loss)`."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import torch

from .....containers import found_in
from .....errors import GradfixError
from .....registry import Field, Original
from .....views.engine import Engine, OutputHookManager, engine_of
from .....views.graph import as_list
from ..output_hooks.division import Division
from ..output_hooks.graph import Reach, mark_unhooked, reach_of
from ..output_hooks.miscount import report_miscount
from . import PATCH
from .bare import forget_bare_pass, is_engines_own, keep_local, note_bare_pass
from .passes import as_engine_backward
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
    engine, result = engine_of(manager), original(manager, outputs)
    if engine is not None and torch.is_grad_enabled():
        _KNOWN.of(engine).forward_step = engine.micro_steps
        if not manager.hook_handles:
            for tensor in found_in(outputs, torch.Tensor) or found_in(getattr(outputs, "__dict__", None), torch.Tensor):
                if tensor.grad_fn is not None:
                    mark_unhooked(engine, tensor)
    return result


def backward(original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
    """In place of `torch.autograd.backward`. A pass that reaches no engine goes through unchanged."""
    if not _may_be_direct():
        return original(tensors, grad_tensors, *args, **kwargs)
    roots = as_list(tensors)
    reach = reach_of(roots)
    hooked = [mark.engine for mark in reach.hooks if not mark.engine.pipeline_parallelism]
    bypassed = _engines_bypassed(reach)
    if (inputs := kwargs.get("inputs")) is not None:
        kwargs["inputs"] = as_list(inputs.values() if isinstance(inputs, dict) else inputs)
        hooked, bypassed = (_holding_any(engines, kwargs["inputs"]) for engines in (hooked, bypassed))
    unhooked = [engine for engine in bypassed if engine not in hooked]
    for engine in unhooked:
        if not engine._support_torch_style_backward and _KNOWN.of(engine).forward_step == engine.micro_steps:
            UNAIDED.of(engine)
    aided = [engine for engine in unhooked if engine._support_torch_style_backward]
    bare = [engine for engine in aided if not (engine in reach.unhooked or is_engines_own(engine))]
    engines = list(dict.fromkeys([*hooked, *(engine for engine in aided if engine not in bare)]))

    def run(divisor: int) -> int:
        gradients = grad_tensors if divisor == 1 else _divided_gradients(roots, grad_tensors, divisor)
        original(roots, gradients, *args, **kwargs)
        return divisor

    for engine in bare:
        keep_local(engine)
    divided_by = _run_as_own(engines, reach, bypassed, run) if engines else run(1)
    for engine in bare:
        note_bare_pass(engine, divided_by)
    return None


def _run_as_own(engines: list[Engine], reach: Reach, bypassed: list[Engine], run: Callable[[int], Any]) -> int:
    """`run` takes what to divide the loss by, and that is returned too."""
    for engine in engines:
        forget_bare_pass(engine)
    all_steps = {engine.gradient_accumulation_steps() for engine in engines}
    steps = max(all_steps)
    divides_loss = steps > 1 and (any(engine in bypassed for engine in engines) or not reach.hooks_should_divide())
    if divides_loss and len(all_steps) > 1:
        raise GradfixError(
            f"this backward pass reaches engines whose gradient_accumulation_steps differ ({sorted(all_steps)}), "
            "and cannot divide each gradient once: give them the same value, or run one backward pass for each"
        )
    divisor = steps if divides_loss else 1
    with Division(engines, steps, () if divides_loss else reach.hooks, alike_only=True) as division:
        as_engine_backward(engines, functools.partial(run, divisor))
    if any(map(_needs_its_epilogue, set(engines) - {mark.engine for mark in reach.hooks})):
        PATCH.changed_results("a backward pass that met none of the engine's outputs was not reduced")
    elif steps > 1 and (divides_loss or not reach.leaves):
        report_miscount(PATCH, reach, division)
    return divisor


def _needs_its_epilogue(engine: Engine) -> bool:
    """Not if hooks sum its gradients, and it has no replica."""
    return engine.seq_dp_world_size > 1 or not vars(engine.optimizer).get("immediate_grad_update")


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


def _holding_any(engines: list[Engine], tensors: list[Any]) -> list[Engine]:
    chosen = set(map(id, tensors))
    return [engine for engine in engines if not chosen.isdisjoint(map(id, engine.module.parameters()))]


def _engines_bypassed(reach: Reach) -> list[Engine]:
    """The engines with a parameter that the gradient reaches without passing a hook."""
    leaves, owners = set(map(id, reach.leaves)), []
    for known in _known[::-1]:
        engine = known.engine()
        if engine is None or not leaves or engine.pipeline_parallelism:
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

    gradients = [None] * len(roots) if grad_tensors is None else as_list(grad_tensors)
    return [*map(divided, roots, gradients), *gradients[len(roots) :]]
