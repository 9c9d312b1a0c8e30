"""Track, parameter by parameter, what ZeRO-3's gradient partitions hold. DeepSpeed tracks it by micro-batch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from deepspeed.accelerator import get_accelerator

from ._zero import as_micro_batch, at_boundary, state_of

PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
_STATE = "_gradfix_partitions"


class Partitions:
    def __init__(self, optimizer: Any) -> None:
        self.params = {param.ds_id: param for group in optimizer.fp16_groups for param in group}
        self.summed: set[int] = set()  # parameters with a gradient in this step
        self.final: set[int] = set()  # those of them whose sum is where the optimizer will read it
        self.cleared: set[int] = set()  # parameters whose partition is known to be zero
        self.incomplete = False

    def complete(self, optimizer: Any) -> None:
        """Add zeros for the parameters that the last pass missed. That also updates any host or NVMe copy."""
        self.incomplete = False
        missed = sorted(self.params.keys() - self.final - self.cleared)
        if not missed:
            return
        unused, accelerator = set(missed) - self.summed, get_accelerator()
        with accelerator.stream(optimizer.reduce_and_partition_stream):
            for number in missed:
                param = self.params[number]
                zeros = torch.zeros_like(
                    getattr(optimizer, PARTITIONS)[number], device=accelerator.current_device_name()
                )
                param.grad = torch.empty_like(param)  # older releases expect one to release
                optimizer.partition_grads([param], [zeros])
        if not accelerator.resolves_data_dependency():
            optimizer.reduce_and_partition_stream.synchronize()
        self.cleared |= unused


def start_or_add(original: Callable[..., Any], optimizer: Any, params: Sequence[Any], gradients: Any) -> Any:
    partitions = state_of(optimizer, _STATE, Partitions)
    numbers = {param.ds_id for param in params}
    fresh = numbers - partitions.summed
    partitions.summed |= fresh
    partitions.cleared -= numbers
    if at_boundary(optimizer) or not optimizer.offload_optimizer:
        partitions.final |= numbers
    else:
        partitions.final -= numbers
    adding = len(fresh) < len(numbers)
    for number in fresh if adding else ():
        getattr(optimizer, PARTITIONS)[number].zero_()
    with as_micro_batch(optimizer, int(adding)):
        return original(optimizer, params, gradients)


def _partitions(optimizer: Any) -> Partitions | None:
    """None where `partition_grads` is bypassed: DeepCompile removes the hooks, and some optimizers replace it."""
    hooked = optimizer._grad_acc_hooks or optimizer._leaf_module_hooks
    return vars(optimizer).get(_STATE) if hooked else None


def complete_at_boundary(original: Callable[..., Any], optimizer: Any) -> Any:
    result = original(optimizer)
    if (partitions := _partitions(optimizer)) is not None:
        partitions.incomplete = True
        if at_boundary(optimizer):
            partitions.complete(optimizer)
    return result


def complete_before_step(original: Callable[..., Any], optimizer: Any) -> Any:
    """With unmanaged accumulation, no backward pass is at the boundary."""
    if (partitions := _partitions(optimizer)) is not None and partitions.incomplete:
        partitions.complete(optimizer)
    return start_again(original, optimizer)


def start_again(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (partitions := _partitions(optimizer)) is not None:
        partitions.summed.clear()
        partitions.final.clear()
        partitions.incomplete = False
    return original(optimizer, *args, **kwargs)
