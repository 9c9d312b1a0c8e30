"""Reduce at the end of each pass what no leaf's hook has, and let no step go ahead without it."""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.graph import is_in_a_pass
from .....views.parameter import gradient_of
from .....views.stage3 import Stage3, coordinator_of, ids_in_buckets, unreduced_in_leaves
from ...zero.names import names_in
from . import PATCH
from .leaf import Leaf

_HOOKS_TO_COME = "_remaining_grad_acc_hooks"


def _leaves_of(optimizer: Stage3) -> list[Leaf]:
    """Empty if the hooks have been removed, as by DeepCompile, which reduces by itself."""
    return [Leaf(optimizer, module) for module in optimizer.leaf_parameters] if optimizer._leaf_module_hooks else []


def _close(leaves: list[Leaf]) -> None:
    for leaf in leaves:
        leaf.close()


_LEAVES = Field(PATCH.id, _leaves_of, close=_close)
_OPTIMIZER: Field[Callable[[], Stage3 | None]] = Field(PATCH.id, lambda leaf: lambda: None)


def follow_leaves(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _LEAVES.of(optimizer)
    for module in optimizer.leaf_parameters:
        _OPTIMIZER.set(module, weakref.ref(optimizer))


def forget_the_trace(original: Original, module: torch.nn.Module, parameter: torch.Tensor) -> Any:
    """An uncalled leaf's weights are gathered as `module` reads them. A first read outdates the recorded order."""
    optimizer = (_OPTIMIZER.get(getattr(parameter, "ds_z3_leaf_module", None)) or (lambda: None))()
    if optimizer is not None and id(parameter) not in getattr(module, "_external_params", ()):
        coordinator = coordinator_of(optimizer)
        if coordinator.is_complete_trace():
            PATCH.acted()
            coordinator._invalidate_trace()
    return original(module, parameter)


def reduce_the_rest(original: Original, optimizer: Stage3) -> Any:
    leaves = _LEAVES.of(optimizer) if optimizer._leaf_module_hooks else []
    stray = set(map(id, unreduced_in_leaves(optimizer))) - ids_in_buckets(optimizer)
    for leaf in leaves:
        if leaf.awaits_reduction or (stray and not stray.isdisjoint(map(id, leaf.params))):
            leaf.reduce(optimizer)
    if vars(optimizer).get(_HOOKS_TO_COME):  # a leaf's hook has not fired, and the next pass must count afresh
        vars(optimizer)[_HOOKS_TO_COME] = 0
    return original(optimizer)


def end_the_pass_in_any_case(engine: Any) -> None:
    """0.18.3 and 0.18.4 end another engine's pass by counting hooks, among them one for each leaf."""
    if is_in_a_pass():  # the callback does nothing if the count has ended the pass
        torch.autograd.Variable._execution_engine.queue_callback(engine.optimizer.run_grad_acc_post_hooks)


def refuse_unreduced(original: Original, optimizer: Stage3) -> Any:
    for param in unreduced_in_leaves(optimizer) if optimizer._leaf_module_hooks else ():
        if gradient_of(param).any():
            lost = (each for each in unreduced_in_leaves(optimizer) if gradient_of(each).any())
            PATCH.acted()
            raise GradfixError(
                f"{names_in(optimizer.module, lost)} got a gradient that ZeRO-3 never reduced, so the step would not "
                "train them. They are in a leaf module (set_z3_leaf_modules), and the gradient came after the "
                "engine's last backward pass. Use engine.backward(loss), or clear it with engine.zero_grad()."
            )
        param.grad = None
    return original(optimizer)
