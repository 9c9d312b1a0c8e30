"""Reduce the gradients of a ZeRO-3 leaf module, however it is called and whatever it returns."""

from __future__ import annotations

from typing import Any

from .....registry import Handler, Patch, Target, lazy_module
from .....views.stage3 import Stage3
from ...engine import seams as engine_seams
from ...passes import events
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    hooks = Target(f"{seams.OPTIMIZER}.create_reduce_and_remove_grad_hooks")
    hooks.expect(uses=["leaf_parameters", "_leaf_module_hooks", "reduce_leaf_module_grads"])


def _has_leaves(optimizer: Stage3) -> bool:
    return bool(optimizer.leaf_parameters)


def _engine_has_leaves(engine: Any) -> bool:
    return bool(getattr(engine.optimizer, "__dict__", {}).get("leaf_parameters"))


def _only_counts_hooks() -> bool:
    return engine_seams.POST_HOOK.exists() and "queue_post_backward_callback" not in engine_seams.PROLOGUE.words()


PATCH = Patch(
    id="zero-stage3-leaf-gradients",
    fault="a ZeRO-3 leaf module that returns a dict, or is never called, is not trained",
    silent=True,
    changes_numbers="a ZeRO-3 leaf module is trained whose gradients were never reduced",
    # A leaf may be reduced twice in a pass, and without the hook by which DeepSpeed counts its way to a pass's end.
    requires=("zero-stage3-sums", "engine-direct-backward"),
    configs=({"zero_stage": (3,)},),
    only_if="a leaf module returns a dict, is never called, or has no positional input that needs a gradient",
    protocol=2,
    probe=_probe,
    handlers=(
        Handler(seams.INIT, _handlers.follow_leaves),
        Handler(seams.READ_FROM_OUTSIDE, _handlers.forget_the_trace),
        Handler(seams.EPILOGUE, _handlers.reduce_the_rest, concerns=_has_leaves),
        Handler(seams.BEFORE_STEP, _handlers.refuse_unreduced, concerns=_has_leaves),
    ),
    listeners=(
        events.pass_begins.calls(
            _handlers.end_the_pass_in_any_case, needed=_only_counts_hooks, concerns=_engine_has_leaves
        ),
    ),
)
