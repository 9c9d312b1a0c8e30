"""The parts of ZeRO stage 3 that the patches use, in one form for every release."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Mapping, Protocol, Sequence

from .parameter import Model, Param
from .zero import AnyZero

if TYPE_CHECKING:
    import torch

PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
_REDUCE = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
_SCATTER = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"


class Coordinator(Protocol):
    """`PartitionedParameterCoordinator`, which records the order of modules and prefetches by it."""

    _PartitionedParameterCoordinator__step_id: int
    _PartitionedParameterCoordinator__submodule_order: Sequence[torch.nn.Module]
    _PartitionedParameterCoordinator__inflight_param_registry: dict[torch.Tensor, Any]  # a handle for each
    _PartitionedParameterCoordinator__n_available_params: int

    def is_complete_trace(self) -> bool: ...
    def _invalidate_trace(self) -> None: ...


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

    def _get_norm_groups(self) -> list[torch.Tensor]: ...
    def get_local_fp32_grad_for_param(self, param: Param) -> torch.Tensor: ...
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


def bucket_keys(optimizer: Stage3) -> list[tuple[Any, ...]]:
    """The arguments that name each bucket: its dtype, or none before 0.17.2."""
    by_dtype = getattr(optimizer, "ipg_buckets", None)
    return [()] if by_dtype is None else [(dtype,) for dtype in sorted(by_dtype, key=str)]


def send_bucket(optimizer: Stage3, key: Sequence[Any]) -> None:
    getattr(optimizer, _REDUCE)(*key)


def ids_in_buckets(optimizer: Stage3) -> set[int]:
    """The `id` of each parameter whose gradient awaits its reduction."""
    return {id(param) for key in bucket_keys(optimizer) for param in bucket_to_reduce(optimizer, key)}


def reduce_buckets_holding(optimizer: Stage3, params: Iterable[Param]) -> bool:
    """Make room for these parameters' next gradients. Returns whether there was such a bucket."""
    wanted = {id(param) for param in params if param.grad is not None}
    keys = bucket_keys(optimizer) if wanted else ()
    found = [key for key in keys if not wanted.isdisjoint(map(id, bucket_to_reduce(optimizer, key)))]
    for key in found:
        send_bucket(optimizer, key)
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


def empty_bucket(optimizer: Stage3, key: Sequence[Any]) -> None:
    """Leave it as a reduction would."""
    params = bucket_to_reduce(optimizer, key)
    for param in params:
        param.grad = None
    params.clear()
    if (by_dtype := getattr(optimizer, "ipg_buckets", None)) is not None:
        by_dtype[key[0]].elements, by_dtype[key[0]].process_group = 0, None


def average_and_scatter(optimizer: Stage3, params: Sequence[Param], dtype: torch.dtype) -> list[torch.Tensor]:
    """This rank's part of the mean of each parameter's gradient."""
    key = (dtype,) if hasattr(optimizer, "ipg_buckets") else ()
    return getattr(optimizer, _SCATTER)(params, *key)


def set_boundary(optimizer: Stage3) -> None:
    """Tell it that the next gradients are the step's last."""
    if (setter := getattr(optimizer, "set_gradient_accumulation_boundary", None)) is not None:
        setter(True)
    else:
        optimizer.is_gradient_accumulation_boundary = True
