"""Make the fused fp16 wrapper take the steps that did not overflow."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import Fp16Optimizer
from . import seams


def _probe() -> None:
    """Upstream's fix only indents a `return`. So try a step without overflow, on a stand-in that has no optimizer."""
    if "loss_scale_config" in seams.FUSED_STEP.words():
        raise NotNeeded("FP16_Optimizer.step is newer than the fix")
    seams.FUSED_STEP.expect(uses=["use_grad_scaling", "_global_grad_norm"])
    step = seams.FUSED_STEP.try_on(
        fused_adam_legacy=False,
        timers=None,
        fp16_groups=[],
        cur_scale=1.0,
        use_grad_scaling=True,
        overflow_checker=SimpleNamespace(has_overflow=lambda parameters: False),
        _update_scale=lambda overflow: None,
    )
    try:
        step()
    except AttributeError as error:
        if "'optimizer'" not in str(error):
            raise
        raise NotNeeded("FP16_Optimizer.step goes on to the update") from None


def _finish_step(original: Original, wrapper: Fp16Optimizer, *args: Any, **kwargs: Any) -> Any:
    # A step that goes through records the norm.
    last_norm, wrapper._global_grad_norm = wrapper._global_grad_norm, None
    overflow = original(wrapper, *args, **kwargs)
    if wrapper._global_grad_norm is not None:
        return overflow
    wrapper._global_grad_norm = last_norm
    if overflow:
        return overflow
    PATCH.changed_results()
    # The overflow check is done and the scale updated. Without this flag the step goes on to unscale and update.
    wrapper.use_grad_scaling = False
    try:
        return original(wrapper, *args, **kwargs)
    finally:
        wrapper.use_grad_scaling = True


PATCH = Patch(
    id="engine-fp16-fused-step",
    fault="fp16 without ZeRO never updates the weights when the optimizer is DeepSpeed's fused Adam",
    affected=">=0.17.6,<0.18.2",
    silent=True,
    changes_numbers="with fp16, fused Adam and no ZeRO, the model trains",
    configs=({"precision": ("fp16",), "zero_stage": (0,)},),
    only_if='the optimizer is FusedAdam, which "Adam" and "AdamW" in the config choose',
    probe=_probe,
    handlers=(Handler(seams.FUSED_STEP, _finish_step),),
)
