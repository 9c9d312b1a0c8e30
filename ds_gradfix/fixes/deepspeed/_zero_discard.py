"""Take parameters' gradients back out of the sums that ZeRO and `BF16_Optimizer` keep until the step."""

from __future__ import annotations

from typing import AbstractSet, Any

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ._zero import PARTITIONS, add_zeros_to_partitions, host_gradient, is_zenflow

_KEEP_SUMS = (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3, BF16_Optimizer)


def keeps_known_sums(engine: Any) -> bool:
    """A pipeline runs whole steps by itself. ZenFlow, SuperOffload and DeepCompile keep sums of their own."""
    optimizer = engine.optimizer
    if not isinstance(optimizer, _KEEP_SUMS) or engine.pipeline_parallelism or is_zenflow(optimizer):
        return False
    return "SuperOffload" not in type(optimizer).__name__ and not getattr(engine, "is_deepcompile_enabled", bool)()


def parameters_of(optimizer: Any) -> list[Any]:
    groups = next(filter(None, (getattr(optimizer, f"{kind}_groups", None) for kind in ("bit16", "bf16", "fp16"))), ())
    return [param for group in groups for param in group]


def covers_all(optimizer: Any, params: AbstractSet[Any]) -> bool:
    return all(param in params or not param.requires_grad for param in parameters_of(optimizer))


def discard(optimizer: Any, params: AbstractSet[Any]) -> None:
    if isinstance(optimizer, BF16_Optimizer):
        _zero_chosen(optimizer.bf16_groups, dict(enumerate(optimizer.fp32_groups_gradients)), params)
    elif isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        _discard_partitions(optimizer, params)
    else:
        _discard_stage_1_and_2(optimizer, params)


def _zero_chosen(groups: Any, sums: dict[int, Any], params: AbstractSet[Any]) -> None:
    for number, pieces in sums.items():
        unpadded = (piece for piece in pieces or () if not getattr(piece, "_zero_padding", False))
        for param, piece in zip(groups[number], unpadded):
            if param in params:
                piece.zero_()


def _discard_partitions(optimizer: Any, params: AbstractSet[Any]) -> None:
    for param in params:
        getattr(optimizer, PARTITIONS)[param.ds_id].zero_()
    if optimizer.offload_optimizer:
        get_accelerator().synchronize()
        add_zeros_to_partitions(optimizer, list(params))


def _discard_stage_1_and_2(optimizer: Any, params: AbstractSet[Any]) -> None:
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


def _zero_on_host(optimizer: Any, param: Any) -> None:
    number, running_sums = optimizer.get_param_id(param), optimizer.accumulated_grads_in_cpu
    host_gradient(optimizer, param).zero_()
    if number in optimizer.norm_for_param_grads:
        optimizer.norm_for_param_grads[number].zero_()
    if hasattr(optimizer, "_get_cpu_offload_accumulator_slice"):  # a buffer for each group, made when first needed
        if running_sums[optimizer.grad_position[number][0]] is not None:
            optimizer._get_cpu_offload_accumulator_slice(param).zero_()
    elif number in running_sums:
        running_sums[number].zero_()
