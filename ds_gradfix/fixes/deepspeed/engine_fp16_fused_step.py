"""Make the fused fp16 wrapper take the steps that did not overflow."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def _finish_step(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    # A step that goes through records the norm, which tells a build that holds the fix from one that does not.
    last_norm, wrapper._global_grad_norm = wrapper._global_grad_norm, None
    overflow = original(wrapper, *args, **kwargs)
    if wrapper._global_grad_norm is not None:
        return overflow
    wrapper._global_grad_norm = last_norm
    if overflow:
        return overflow
    # The overflow check is done and the scale updated. Without this flag the step goes on to unscale and update.
    wrapper.use_grad_scaling = False
    try:
        return original(wrapper, *args, **kwargs)
    finally:
        wrapper.use_grad_scaling = True


def install(edits: Edits) -> None:
    from ...registry.shape import expect, words
    from ._fp16_wrappers import FP16_Optimizer

    if "loss_scale_config" in words(FP16_Optimizer.step):
        raise NotNeeded("FP16_Optimizer.step is newer than the fix")
    expect(FP16_Optimizer, "step", uses=["use_grad_scaling", "_global_grad_norm"])
    edits.wrap(FP16_Optimizer, "step", _finish_step)


PATCH = Patch(
    id="engine-fp16-fused-step",
    fault="fp16 without ZeRO never updates the weights when the optimizer is DeepSpeed's fused Adam",
    affected=">=0.17.6,<0.18.2",
    fixed_in="0.18.2",
    install=install,
    silent=True,
    changes_numbers="with fp16, fused Adam and no ZeRO, the model trains",
    configs=({"precision": ("fp16",), "zero_stage": (0,)},),
    only_if='the optimizer is FusedAdam, which "Adam" and "AdamW" in the config choose',
)
