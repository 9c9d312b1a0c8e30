"""Keep the result when ZeRO-1 averages gradients that it summed in another dtype."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.parameter import Param
from ....views.zero import Zero, replicas_of
from . import seams

_GRADIENT_TO_REDUCE = Target(f"{seams.OPTIMIZER}.get_gradient_for_reduction")


def _probe() -> None:
    import torch

    param = SimpleNamespace(grad_accum=torch.zeros(1, dtype=torch.float32, device="cpu"))
    if _GRADIENT_TO_REDUCE.try_on(use_grad_accum_attribute=True, dtype=torch.float16)(param) is param.grad_accum:
        raise NotNeeded("the sums themselves are reduced in this build")
    seams.FILL_BUCKET.expect(takes=["param", "i"], uses=["get_gradient_for_reduction"])


def _averages_a_copy(optimizer: Zero) -> bool:
    """A single rank has nothing to average, and keeps its unrounded sums."""
    return optimizer.use_grad_accum_attribute and replicas_of(optimizer) > 1


def _convert_first(original: Original, optimizer: Zero, param: Param, i: int) -> Any:
    """Convert the sum to the optimizer's dtype, or DeepSpeed would average a converted copy and discard it."""
    if param.grad is not None:  # before 0.16.5, overlap_comm gets here with the last micro-batch not yet added
        param.grad_accum = param.grad if param.grad_accum is None else param.grad_accum + param.grad
        param.grad = None
    if param.grad_accum is not None and param.grad_accum.dtype != optimizer.dtype:
        PATCH.changed_results("each weight learned from one rank's data alone")
        param.grad_accum = param.grad_accum.to(optimizer.dtype)
    return original(optimizer, param, i)


PATCH = Patch(
    id="zero-fp32-sums-average",
    fault="ZeRO-1 with half precision and grad_accum_dtype discards the average over the ranks",
    affected="<0.19.8",
    silent=True,
    configs=(
        {"zero_stage": (1,), "precision": ("fp16",), "fp32_sums": (True,)},
        {"zero_stage": (1,), "precision": ("bf16",), "fp32_sums": (True,), "offload": (True,)},
    ),
    only_if="the job has several data-parallel ranks",
    probe=_probe,
    handlers=(Handler(seams.FILL_BUCKET, _convert_first, concerns=_averages_a_copy),),
)
