"""Take parameters' gradients back out of the sums that ZeRO and `BF16_Optimizer` keep until the step."""

from __future__ import annotations

from typing import AbstractSet, Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ....views.engine import Engine, is_enabled
from ....views.stage3 import Stage3, partitions_of
from ....views.zero import Zero, host_gradient, host_sum, is_zenflow
from .gradients import add_zeros_to_partitions
from .sums import SUMS

_SUM_IN_GRAD = (FP16_Optimizer, FP16_UnfusedOptimizer)
_KEEP_SUMS = (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3, BF16_Optimizer, *_SUM_IN_GRAD)


def keeps_known_sums(engine: Engine) -> bool:
    """A pipeline runs whole steps by itself. ZenFlow, SuperOffload and DeepCompile keep sums of their own."""
    optimizer = engine.optimizer
    if not isinstance(optimizer, _KEEP_SUMS) or engine.pipeline_parallelism or is_zenflow(optimizer):
        return False
    return "SuperOffload" not in type(optimizer).__name__ and not is_enabled(engine, "is_deepcompile_enabled", False)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    groups = next(filter(None, (getattr(optimizer, f"{kind}_groups", None) for kind in ("bit16", "bf16", "fp16"))), ())
    return [param for group in groups for param in group]


def shards_gradients(optimizer: Any) -> bool:
    return isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) or getattr(optimizer, "partition_gradients", False)


def covers_all(optimizer: Any, params: AbstractSet[torch.Tensor]) -> bool:
    return all(param in params or not param.requires_grad for param in parameters_of(optimizer))


def holds_sums(optimizer: Any) -> bool:
    """Whether gradients are anywhere but in `.grad`. It looks at no tensor's values."""
    if isinstance(optimizer, _SUM_IN_GRAD):
        return False
    if isinstance(optimizer, BF16_Optimizer):
        return any(map(any, optimizer.fp32_groups_has_gradients))
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        return bool(optimizer.micro_step_id)
    if optimizer.cpu_offload and (optimizer.partition_gradients or optimizer.norm_for_param_grads):
        return True
    if any(optimizer.averaged_gradients.values()) or any(getattr(optimizer, "all_grad_tensors", {}).values()):
        return True
    return any(getattr(param, "grad_accum", None) is not None for param in parameters_of(optimizer))


def discard(optimizer: Any, params: AbstractSet[torch.Tensor]) -> None:
    SUMS.of(optimizer).before_discard()
    if isinstance(optimizer, BF16_Optimizer):
        _zero_chosen(optimizer.bf16_groups, dict(enumerate(optimizer.fp32_groups_gradients)), params)
    elif isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        _discard_partitions(optimizer, params)
    elif not isinstance(optimizer, _SUM_IN_GRAD):
        _discard_stage_1_and_2(optimizer, params)


def _zero_chosen(groups: Any, sums: dict[int, Any], params: AbstractSet[torch.Tensor]) -> None:
    for number, pieces in sums.items():
        unpadded = (piece for piece in pieces or () if not getattr(piece, "_zero_padding", False))
        for param, piece in zip(groups[number], unpadded):
            if param in params:
                piece.zero_()


def _discard_partitions(optimizer: Stage3, params: AbstractSet[torch.Tensor]) -> None:
    for param in params:
        partitions_of(optimizer)[param.ds_id].zero_()
    if optimizer.offload_optimizer:
        get_accelerator().synchronize()
        add_zeros_to_partitions(optimizer, list(params))


def _discard_stage_1_and_2(optimizer: Zero, params: AbstractSet[torch.Tensor]) -> None:
    everything = covers_all(optimizer, params)
    for sums in (optimizer.averaged_gradients, getattr(optimizer, "all_grad_tensors", {})):
        _zero_chosen(optimizer.params_in_partition, sums, params)
        if everything:
            sums.update(dict.fromkeys(sums))
    for param in params:
        param.grad_accum = None
    if not optimizer.cpu_offload:
        return
    get_accelerator().synchronize()  # copies to the host may be on their way
    for param in (param for group in optimizer.params_in_partition for param in group if param in params):
        _zero_on_host(optimizer, param)
    if everything:
        optimizer.reset_cpu_buffers()  # which also forgets an overflow


def _zero_on_host(optimizer: Zero, param: torch.Tensor) -> None:
    norm = optimizer.norm_for_param_grads.get(optimizer.get_param_id(param))
    for held in (host_gradient(optimizer, param), host_sum(optimizer, param), norm):
        if held is not None:
            held.zero_()
