"""Keep the result when ZeRO-1 averages gradients that it summed in another dtype."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape


def install(edits: Edits) -> None:
    import torch
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    getter = shape.expect(DeepSpeedZeroOptimizer, "get_gradient_for_reduction", uses=["grad_accum"], takes=["param"])
    if "to" not in shape.words(getter):
        raise NotNeeded("the sums themselves are reduced in this build")

    def keep_the_copy(original: Callable[..., Any], optimizer: Any, param: Any) -> Any:
        # A single rank has nothing to average, and keeps its unrounded sums.
        if not optimizer.use_grad_accum_attribute or torch.distributed.get_world_size(optimizer.dp_process_group) == 1:
            return original(optimizer, param)
        if param.grad is not None:  # before 0.16.5, overlap_comm gets here with the last micro-batch not yet added
            param.grad_accum = param.grad if param.grad_accum is None else param.grad_accum + param.grad
            param.grad = None
        param.grad_accum = original(optimizer, param)
        return param.grad_accum

    edits.wrap(DeepSpeedZeroOptimizer, "get_gradient_for_reduction", keep_the_copy)


PATCH = Patch(
    id="zero-fp32-sums-average",
    fault="ZeRO-1 with half precision and fp32 gradient sums discards the average over the ranks",
    affected="<0.19.8",
    fixed_in="0.19.8",
    install=install,
    silent=True,
    changes_numbers="with ZeRO-1, half precision and fp32 sums, each weight now learns from every rank's data",
    configs=(
        {"zero_stage": (1,), "precision": ("fp16",), "fp32_sums": (True,)},
        {"zero_stage": (1,), "precision": ("bf16",), "fp32_sums": (True,), "offload": (True,)},
    ),
    only_if="the job has several data-parallel ranks",
)
