"""Reach into the sums of gradients that ZeRO and `BF16_Optimizer` keep until the step."""

from __future__ import annotations

from typing import AbstractSet, Any, Iterable, Iterator

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ....views.engine import Engine, is_enabled
from ....views.stage3 import partitions_of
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
        # Newer releases count a pass only when the next forward call comes.
        return bool(optimizer.micro_step_id or getattr(optimizer, "_epilogue_ran_this_backward", False))
    if optimizer.cpu_offload and (optimizer.partition_gradients or optimizer.norm_for_param_grads):
        return True
    if any(optimizer.averaged_gradients.values()) or any(getattr(optimizer, "all_grad_tensors", {}).values()):
        return True
    return any(getattr(param, "grad_accum", None) is not None for param in parameters_of(optimizer))


def in_sums(optimizer: Any, params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose gradient may have left `.grad` for the sums."""
    if isinstance(optimizer, BF16_Optimizer):
        pairs = zip(optimizer.bf16_groups, optimizer.fp32_groups_has_gradients)
        summed = {param for group, flags in pairs for param, is_summed in zip(group, flags) if is_summed}
        return [param for param in params if param in summed]
    return [param for param in params if param.requires_grad] if holds_sums(optimizer) else []


def discard(optimizer: Any, params: AbstractSet[torch.Tensor]) -> None:
    SUMS.of(optimizer).before_discard()
    for total in _running_sums(optimizer, params):
        total.zero_()
    if isinstance(optimizer, DeepSpeedZeroOptimizer):
        _forget_stage_1_and_2(optimizer, params)
    _refresh_stage3_on_host(optimizer, params)


@torch.no_grad()
def divide_sums(optimizer: Any, divisor: float) -> None:
    """Between two micro-batches. At the end of a step the sums have become norms and the optimizer's gradients too."""
    params = parameters_of(optimizer)
    own = () if isinstance(optimizer, BF16_Optimizer) else (vars(p).get("grad_accum", None) for p in params)
    totals = [*_running_sums(optimizer, set(params)), *own, *(param.grad for param in params)]
    get_accelerator().synchronize()  # reductions may be running
    for total in {each.data_ptr(): each for each in totals if each is not None and each.numel()}.values():
        total.div_(divisor)
    _refresh_stage3_on_host(optimizer, params)


def _refresh_stage3_on_host(optimizer: Any, params: Iterable[torch.Tensor]) -> None:
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) and optimizer.offload_optimizer:
        get_accelerator().synchronize()
        add_zeros_to_partitions(optimizer, list(params))


def _running_sums(optimizer: Any, params: AbstractSet[torch.Tensor]) -> Iterator[torch.Tensor]:
    if isinstance(optimizer, BF16_Optimizer):
        yield from _chosen(optimizer.bf16_groups, dict(enumerate(optimizer.fp32_groups_gradients)), params)
    elif isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        yield from (partitions_of(optimizer)[param.ds_id] for param in params)
    elif isinstance(optimizer, DeepSpeedZeroOptimizer):
        for sums in (optimizer.averaged_gradients, getattr(optimizer, "all_grad_tensors", {})):
            yield from _chosen(optimizer.params_in_partition, sums, params)
        if optimizer.cpu_offload:
            get_accelerator().synchronize()  # copies to the host may be on their way
            for param in _in_partition(optimizer, params):
                yield from (
                    each for each in (host_gradient(optimizer, param), host_sum(optimizer, param)) if each is not None
                )


def _chosen(groups: Any, sums: dict[int, Any], params: AbstractSet[torch.Tensor]) -> Iterator[torch.Tensor]:
    for number, pieces in sums.items():
        unpadded = (piece for piece in pieces or () if not getattr(piece, "_zero_padding", False))
        yield from (piece for param, piece in zip(groups[number], unpadded) if param in params)


def _in_partition(optimizer: Zero, params: AbstractSet[torch.Tensor]) -> list[torch.Tensor]:
    return [param for group in optimizer.params_in_partition for param in group if param in params]


def _forget_stage_1_and_2(optimizer: Zero, params: AbstractSet[torch.Tensor]) -> None:
    for param in params:
        param.grad_accum = None
    for param in _in_partition(optimizer, params) if optimizer.cpu_offload else ():
        if (norm := optimizer.norm_for_param_grads.get(optimizer.get_param_id(param))) is not None:
            norm.zero_()
    if covers_all(optimizer, params):
        for sums in (optimizer.averaged_gradients, getattr(optimizer, "all_grad_tensors", {})):
            sums.update(dict.fromkeys(sums))
        if optimizer.cpu_offload:
            optimizer.reset_cpu_buffers()  # which also forgets an overflow
