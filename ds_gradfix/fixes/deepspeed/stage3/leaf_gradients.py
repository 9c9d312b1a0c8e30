"""Stop a ZeRO-3 step that would leave a leaf module untrained."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Handler, Original, Patch, Target
from ....views.stage3 import Stage3, unreduced_in_leaves
from ..zero.names import names_in
from . import seams


def _probe() -> None:
    Target(f"{seams.OPTIMIZER}.create_reduce_and_remove_grad_hooks").expect(uses=["leaf_parameters"])


def _refuse_unreduced(original: Original, optimizer: Stage3) -> Any:
    # DeepCompile removes the hooks, and reduces by itself.
    for param in unreduced_in_leaves(optimizer) if optimizer._leaf_module_hooks else ():
        if param.grad.any():
            lost = (each for each in unreduced_in_leaves(optimizer) if each.grad.any())
            PATCH.acted()
            raise GradfixError(
                f"{names_in(optimizer.module, lost)} got a gradient that ZeRO-3 never reduced, so the step would not "
                "train them. That happens in a leaf module (set_z3_leaf_modules) that is never called, or returns "
                "anything but a tensor or a tuple of tensors. Mark another module as the leaf, or none."
            )
        param.grad = None
    return original(optimizer)


PATCH = Patch(
    id="zero-stage3-leaf-gradients",
    fault="a ZeRO-3 leaf module that returns a dict, or is never called, is not trained",
    affected="",
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="a leaf module returns a dict or is never called; the patch then gives an error, and cannot train it",
    probe=_probe,
    handlers=(Handler(seams.BEFORE_STEP, _refuse_unreduced),),
)
