"""Clear the gradients after a bf16 step without ZeRO."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect, words
    from ._fp16_wrappers import WRAPPERS, FP16_UnfusedOptimizer

    # The fix is too small to see in the names that the step uses, but it came with this parameter.
    if "low_precision_dtype" in words(FP16_UnfusedOptimizer.__init__):
        raise NotNeeded("bf16 gradients are cleared without ZeRO too")
    expect(DeepSpeedEngine, "_take_model_step", uses=["bfloat16_enabled", "zero_grad"])

    def clear_after(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(engine, *args, **kwargs)
        if isinstance(engine.optimizer, WRAPPERS) and engine.bfloat16_enabled():
            engine.optimizer.zero_grad()
        return result

    edits.wrap(DeepSpeedEngine, "_take_model_step", clear_after)


PATCH = Patch(
    id="engine-bf16-zero-grad",
    fault="bf16 without ZeRO never clears gradients, so each step applies the sum of all so far",
    affected=">=0.17.6,<0.18.6",
    fixed_in="0.18.6",
    install=install,
    silent=True,
    changes_numbers="with bf16 and no ZeRO, a step applies only its own gradients",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7837",),
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the optimizer is not FusedAdam",
)
