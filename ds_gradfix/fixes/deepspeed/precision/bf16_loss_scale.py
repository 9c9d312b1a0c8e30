"""Turn off the fp16 loss scale that the unfused wrapper keeps for bf16."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import Fp16Optimizer
from ..engine import seams as engine_seams
from . import seams


def _probe() -> None:
    if "low_precision_dtype" in seams.UNFUSED_INIT.words():
        raise NotNeeded("FP16_UnfusedOptimizer knows that bf16 needs no loss scale")
    seams.UNFUSED_INIT.expect(uses=["cur_scale", "dynamic_loss_scale", "fp16_groups"])


def _then_drop_scale(original: Original, wrapper: Fp16Optimizer, *args: Any, **kwargs: Any) -> Any:
    import torch

    result = original(wrapper, *args, **kwargs)
    dtypes = {parameter.dtype for group in wrapper.fp16_groups for parameter in group}
    if torch.bfloat16 in dtypes and torch.float16 not in dtypes:
        _report(wrapper.cur_scale)
        wrapper.dynamic_loss_scale, wrapper.cur_scale = False, 1.0
    return result


def _report(scale: float) -> None:
    if scale != 1 and engine_seams.DIVIDE_AT_OUTPUT.exists():  # the releases that never apply the scale
        PATCH.changed_results(f"gradients were {scale:,.0f} times too small")
    else:
        PATCH.acted()


PATCH = Patch(
    id="engine-bf16-loss-scale",
    fault="bf16 without ZeRO gets a loss scale, which grows until clipping fails or, from 0.18.3, is never applied",
    affected=">=0.17.6,<0.18.6",
    silent=True,
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the optimizer is not FusedAdam",
    probe=_probe,
    # A checkpoint holds the scale too.
    handlers=(Handler(seams.UNFUSED_INIT, _then_drop_scale), Handler(seams.UNFUSED_LOAD, _then_drop_scale)),
)
