"""Make ZeRO-2 add its micro-batches in the dtype that `grad_accum_dtype` asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.parameter import Param, gradient_of
from ....views.zero import Zero, at_boundary, is_zenflow
from . import seams

if TYPE_CHECKING:
    from torch import Tensor


def _probe() -> None:
    if "_use_compact_grad_partition_buffer" in seams.EPILOGUE.words():
        raise NotNeeded("the sums have a buffer of their own dtype")
    seams.EPILOGUE.expect(uses=["add_", "gradient_accumulation_dtype"])
    seams.ADD_ON_HOST.expect(takes=["param"], uses=["temp_grad_buffer_for_gpu_offload", "accumulated_grads_in_cpu"])


def _asks_for_wider_sums(optimizer: Zero) -> bool:
    import torch

    is_wider = optimizer.gradient_accumulation_dtype is torch.float32 and optimizer.dtype is not torch.float32
    keeps_fp32 = optimizer.single_partition_of_fp32_groups[0].dtype is torch.float32
    return is_wider and keeps_fp32 and optimizer.partition_gradients and not is_zenflow(optimizer)


def _offloads_wider_sums(optimizer: Zero) -> bool:
    return optimizer.cpu_offload and _asks_for_wider_sums(optimizer)


def _widen_sums(original: Original, optimizer: Zero) -> Any:
    """Only as a second pass is added, so that a step of one pass keeps its memory."""
    table = getattr(optimizer, "all_grad_tensors", optimizer.averaged_gradients)
    for sums in filter(None, table.values()):
        for place, total in enumerate(sums):
            if total.dtype is not optimizer.gradient_accumulation_dtype:
                sums[place] = total.float()
                PATCH.changed_results()
    return original(optimizer)


def _add_wide_gradient(original: Original, optimizer: Zero, param: Param, *args: Any) -> Any:
    """With offload, DeepSpeed adds the running sum into the gradient."""
    if optimizer.micro_step_id <= 0 and at_boundary(optimizer):
        return original(optimizer, param, *args)
    gradient = gradient_of(param)
    narrow, gradient.data = gradient.data, gradient.data.float()
    try:
        return original(optimizer, param, *args)
    finally:
        gradient.data = narrow


def _widen_host_sum(original: Original, optimizer: Any, param: Param) -> Any:
    sums, number = optimizer.accumulated_grads_in_cpu, optimizer.get_param_id(param)
    if number not in sums:
        sums[number] = _zeros_on_host(optimizer, param.numel())
        optimizer.temp_grad_buffer_for_gpu_offload = optimizer.temp_grad_buffer_for_gpu_offload.float()
    if optimizer.micro_step_id > 0:
        PATCH.changed_results(on_every_rank=False)
    return original(optimizer, param)


def _zeros_on_host(optimizer: Any, count: int) -> Tensor:
    import torch
    from deepspeed.accelerator import get_accelerator

    zeros = torch.zeros(count, dtype=torch.float32, device=optimizer.device)
    return get_accelerator().pin_memory(zeros) if optimizer.cpu_offload_pin_memory else zeros


PATCH = Patch(
    id="zero-fp32-sums",
    fault="ZeRO-2 adds micro-batches in half precision, though grad_accum_dtype asks for fp32",
    affected="<0.19.8",
    silent=True,
    changes_numbers="ZeRO-2 adds its micro-batches in fp32, as grad_accum_dtype asks",
    configs=({"zero_stage": (2,), "fp32_sums": (True,), "precision": ("bf16", "fp16"), "accumulation": (True,)},),
    probe=_probe,
    handlers=(
        Handler(seams.EPILOGUE, _widen_sums, concerns=lambda zero: _asks_for_wider_sums(zero) and not zero.cpu_offload),
        Handler(seams.KEEP_GRADIENT, _add_wide_gradient, concerns=_offloads_wider_sums),
        Handler(seams.ADD_ON_HOST, _widen_host_sum, concerns=_offloads_wider_sums),
    ),
)
