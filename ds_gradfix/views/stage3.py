"""The parts of ZeRO stage 3 that the patches use, in one form for every release."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Mapping, Protocol, Sequence

from .parameter import Model, Param
from .zero import AnyZero

if TYPE_CHECKING:
    import torch

PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
_REDUCE = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"


class Coordinator(Protocol):
    """`PartitionedParameterCoordinator`, which records the order of modules and prefetches by it."""

    _PartitionedParameterCoordinator__step_id: int
    _PartitionedParameterCoordinator__submodule_order: Sequence[torch.nn.Module]

    def is_complete_trace(self) -> bool: ...


class Stage3(AnyZero, Protocol):
    """`DeepSpeedZeroOptimizer_Stage3`. Its parameters go by `ds_id`."""

    module: Model
    fp16_groups: list[list[Param]]
    fp32_partitioned_groups_flat: list[torch.Tensor]
    leaf_parameters: dict[torch.nn.Module, list[Param]]
    offload_optimizer: bool
    swap_optimizer: bool
    grad_position: dict[int, Any]
    parameter_offload: Any
    reduce_and_partition_stream: Any
    params_in_ipg_bucket: list[Param]  # before 0.17.2
    _grad_acc_hooks: list[Any]
    _leaf_module_hooks: list[Any]

    def get_param_id(self, param: Param) -> int: ...
    def partition_grads(self, params: list[Param], partitions: list[torch.Tensor]) -> Any: ...
    def independent_gradient_partition_epilogue(self) -> None: ...
    def reduce_ready_partitions_and_remove_grads(self, param: Param) -> None: ...


def partitions_of(optimizer: Stage3) -> Mapping[int, torch.Tensor]:
    """This rank's part of each parameter's sum."""
    return getattr(optimizer, PARTITIONS)


def bucket_to_reduce(optimizer: Stage3, arguments: Sequence[Any]) -> list[Param]:
    """The parameters that `__reduce_and_partition_ipg_grads` reduces when it is called with these arguments."""
    by_dtype = getattr(optimizer, "ipg_buckets", None)
    return optimizer.params_in_ipg_bucket if by_dtype is None else by_dtype[arguments[0]].params


def _buckets(optimizer: Stage3) -> list[tuple[tuple[Any, ...], list[Param]]]:
    """The arguments that reduce each bucket, and its parameters."""
    by_dtype = getattr(optimizer, "ipg_buckets", None)
    if by_dtype is None:
        return [((), optimizer.params_in_ipg_bucket)]
    return [((dtype,), by_dtype[dtype].params) for dtype in sorted(by_dtype, key=str)]


def ids_in_buckets(optimizer: Stage3) -> set[int]:
    """The `id` of each parameter whose gradient awaits its reduction."""
    return {id(param) for _, params in _buckets(optimizer) for param in params}


def reduce_buckets_holding(optimizer: Stage3, params: Iterable[Param]) -> bool:
    """Make room for these parameters' next gradients. Returns whether there was such a bucket."""
    wanted = {id(param) for param in params if param.grad is not None}
    found = [arguments for arguments, held in _buckets(optimizer) if wanted and not wanted.isdisjoint(map(id, held))]
    for arguments in found:
        getattr(optimizer, _REDUCE)(*arguments)
    return bool(found)


def unreduced_in_leaves(optimizer: Stage3) -> list[Param]:
    """Other parameters have a hook each, but those of a leaf module share one on the module, which may not fire."""
    return [param for params in optimizer.leaf_parameters.values() for param in params if param.grad is not None]


def coordinator_of(optimizer: Stage3) -> Coordinator:
    offload = optimizer.parameter_offload
    return getattr(offload, "param_coordinator", None) or offload.get_param_coordinator(training=True)


def add_zeros_to_partitions(optimizer: Stage3, params: Sequence[Param]) -> None:
    """Through DeepSpeed's own code, which also updates any host or NVMe copy, and the norm."""
    import torch
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    with accelerator.stream(optimizer.reduce_and_partition_stream):
        for param in params:
            zeros = torch.zeros_like(partitions_of(optimizer)[param.ds_id], device=accelerator.current_device_name())
            param.grad = torch.empty_like(param)  # older releases expect one to release
            optimizer.partition_grads([param], [zeros])
    if not accelerator.resolves_data_dependency():
        optimizer.reduce_and_partition_stream.synchronize()
