"""Turn off the fp16 loss scale that the unfused wrapper keeps for bf16."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    import torch

    from ...registry.shape import expect, words
    from ._fp16_wrappers import FP16_UnfusedOptimizer

    if "low_precision_dtype" in words(FP16_UnfusedOptimizer.__init__):
        raise NotNeeded("FP16_UnfusedOptimizer knows that bf16 needs no loss scale")
    expect(FP16_UnfusedOptimizer, "__init__", uses=["cur_scale", "dynamic_loss_scale", "fp16_groups"])

    def then_drop_scale(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(wrapper, *args, **kwargs)
        dtypes = {parameter.dtype for group in wrapper.fp16_groups for parameter in group}
        if torch.bfloat16 in dtypes and torch.float16 not in dtypes:
            wrapper.dynamic_loss_scale, wrapper.cur_scale = False, 1.0
        return result

    edits.wrap(FP16_UnfusedOptimizer, "__init__", then_drop_scale)
    edits.wrap(FP16_UnfusedOptimizer, "load_state_dict", then_drop_scale)  # a checkpoint holds the scale


PATCH = Patch(
    id="engine-bf16-loss-scale",
    fault="bf16 without ZeRO gets a loss scale, which grows until clipping fails or, from 0.18.3, is never applied",
    affected=">=0.17.6,<0.18.6",
    fixed_in="0.18.6",
    install=install,
    silent=True,
    changes_numbers="with bf16 and no ZeRO there is no loss scale; from 0.18.3 gradients were 65,536 times too small",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7837",),
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the optimizer is not FusedAdam",
)
