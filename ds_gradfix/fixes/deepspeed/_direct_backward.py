"""Give a direct `loss.backward()` the division, prologue and epilogue of `engine.backward(loss)`."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import torch

from ...errors import GradfixError
from ._output_graph import Reach, reach_of
from ._output_hooks import Division, engine_of
from ._prologue import after_one_prologue

# Every engine, oldest first, with the micro-step of its last forward pass. A WeakKeyDictionary is slow to iterate.
_engines: dict[weakref.ref[Any], int | None] = {}
_UNREDUCED = "_gradfix_unreduced"


def note_engine(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    _engines[weakref.ref(engine)] = None


def forget_engine(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    for reference in list(_engines):
        if reference() is engine or reference() is None:
            _engines.pop(reference, None)
    return original(engine, *args, **kwargs)


def note_forward(original: Callable[..., Any], manager: Any, outputs: Any) -> Any:
    engine = engine_of(manager)
    if engine is not None and torch.is_grad_enabled():
        _engines[weakref.ref(engine)] = engine.micro_steps
    return original(manager, outputs)


def backward(original: Callable[..., Any], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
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
        return _as_engine_backward(engines, run, [engine for engine in bypassed if _can_wait(engine, hooked)])


def note_reduction(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    vars(engine).pop(_UNREDUCED, None)
    return original(engine, *args, **kwargs)


def reduce_before_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if vars(engine).pop(_UNREDUCED, False):
        held = map(engine.optimizer.get_param_gradient_attribute, engine.optimizer.param_dict.values())
        if any(gradient is not None for gradient in held):
            _as_engine_backward([engine], lambda: None)
    return original(engine, *args, **kwargs)


def _can_wait(engine: Any, hooked: Sequence[Any]) -> bool:
    """Under ZeRO-1 such a pass is ordinary PyTorch until the step: one rank may run it alone, and clear it."""
    settings = vars(engine.optimizer)
    if engine in hooked or settings.get("partition_gradients") is not False:
        return False
    return not (settings["overlap_comm"] and engine.is_gradient_accumulation_boundary())


def _may_be_direct() -> bool:
    """Not if an engine drives the pass, or if it is nested in another, as a reentrant checkpoint's is."""
    found = False
    for reference in list(_engines):
        engine = reference()
        if engine is None:
            continue
        if engine._running_engine_backward:
            return False
        found = found or not engine.pipeline_parallelism
    return found and torch._C._current_graph_task_id() == -1


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, torch.Tensor) or hasattr(value, "node") else list(value)


def _engines_bypassed(reach: Reach) -> list[Any]:
    """The engines with a parameter that the gradient reaches without passing a hook."""
    leaves, owners = set(map(id, reach.leaves)), []
    for reference, forward_step in reversed(list(_engines.items())):
        engine = reference()
        if engine is None or not leaves:
            continue
        # Without ZeRO, or in evaluation, calling the bare module is ordinary PyTorch and none of the engine's business.
        training = engine._support_torch_style_backward and engine.module.training
        if engine.pipeline_parallelism or not (training or forward_step == engine.micro_steps):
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


def _as_engine_backward(engines: Sequence[Any], run: Callable[[], Any], waiting: Sequence[Any] = ()) -> None:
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


def _end_without_reducing(engine: Any) -> None:
    reduces, engine.enable_backward_allreduce = engine.enable_backward_allreduce, False
    try:
        engine._backward_epilogue()
    finally:
        engine.enable_backward_allreduce = reduces
    vars(engine)[_UNREDUCED] = True
