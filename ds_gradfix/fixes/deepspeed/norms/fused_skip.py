"""Make the fused wrapper skip a bf16 step in which it has found an overflow."""

from __future__ import annotations

import math
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import FusedOptimizer
from ..precision.seams import FUSED_STEP
from . import seams


class _OverflowFoundError(Exception):
    """Leaves the step just before it would update the weights."""


def _probe() -> None:
    if "is_invalid_grad_norm" in FUSED_STEP.words():
        raise NotNeeded("FP16_Optimizer.step tests the norm")
    FUSED_STEP.expect(uses=["use_grad_scaling", "UNSCALE_AND_CLIP_TIMER", seams.FUSED_UNSCALE.name])


def _is_bf16(wrapper: FusedOptimizer) -> bool:
    import torch

    return wrapper.low_precision_dtype is torch.bfloat16 and not getattr(wrapper, "fused_adam_legacy", False)


def _stop_on_overflow(original: Original, wrapper: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
    if wrapper.overflow:
        raise _OverflowFoundError
    return original(wrapper, *args, **kwargs)


def _skip_on_overflow(original: Original, wrapper: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.runtime.fp16.fused_optimizer import UNSCALE_AND_CLIP_TIMER

    try:
        return original(wrapper, *args, **kwargs)
    except _OverflowFoundError:
        PATCH.changed_results()
    if wrapper.timers:
        wrapper.timers(UNSCALE_AND_CLIP_TIMER).stop()
    for master in wrapper.fp32_groups_flat:
        master.grad = None
    wrapper._global_grad_norm = math.inf
    return True


PATCH = Patch(
    id="engine-bf16-fused-skip",
    fault="bf16 with fused Adam and no ZeRO counts an overflowed step as skipped, and applies it with a norm of 1",
    affected=">=0.17.6,<0.19.8",
    silent=True,
    changes_numbers="a step whose gradients are not finite is skipped, and its norm is reported as inf",
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the optimizer is FusedAdam, and a batch gives a gradient that is not finite",
    probe=_probe,
    handlers=(
        Handler(FUSED_STEP, _skip_on_overflow, concerns=_is_bf16),
        Handler(seams.FUSED_UNSCALE, _stop_on_overflow, concerns=_is_bf16),
    ),
)
