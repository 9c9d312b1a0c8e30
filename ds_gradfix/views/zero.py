"""The parts of ZeRO's optimizer for stages 1 and 2 that the patches use, in one form for every release."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator, Protocol

from .parameter import Param, gradient_of

if TYPE_CHECKING:
    import torch

# An attribute of a tiled layer's parameters. Their hook runs for each tile, and it is false for all but the last.
TILED = "ds_grad_is_ready"
# An attribute of an optimizer whose Muon updates zero-muon-update makes at the step, so that its sums stay gradients.
MUON_AT_STEP = "_gradfix_muon_at_step"


class AnyZero(Protocol):
    """What all three stages have."""

    optimizer: torch.optim.Optimizer
    dp_process_group: torch.distributed.ProcessGroup | None
    contiguous_gradients: bool
    reduce_scatter: bool
    micro_step_id: int
    is_gradient_accumulation_boundary: bool | Callable[[], bool]  # read it with `at_boundary`
    dtype: torch.dtype
    communication_data_type: torch.dtype
    reduce_bucket_size: int
    postscale_gradients: bool
    gradient_predivide_factor: float
    sequence_parallel_size: int
    overflow: bool  # whether the last step was skipped
    clip_grad: float
    norm_for_param_grads: dict[int, torch.Tensor]  # with offload
    _global_grad_norm: Any

    # From 0.17.2:
    ipg_buckets: dict[torch.dtype, Any]
    torch_autocast_gradscaler: Any

    def get_param_id(self, param: Param) -> int: ...


class Zero(AnyZero, Protocol):
    """`DeepSpeedZeroOptimizer`. It numbers the parameters alike on every rank."""

    bit16_groups: list[list[Param]]
    round_robin_bit16_groups: list[list[Param]]
    real_dp_process_group: list[torch.distributed.ProcessGroup]
    params_in_partition: list[list[Param]]
    param_dict: dict[int, Param]
    param_id: dict[int, int]  # the number for each `id`
    param_names: dict[torch.Tensor, str]
    grad_position: dict[int, list[int]]  # the group, the start in the parameter and in the partition, and the length
    gradient_accumulation_dtype: torch.dtype
    gradient_accumulation_steps: int
    use_grad_accum_attribute: bool  # ZeRO-1 sums in `param.grad_accum` if the two dtypes differ
    partition_gradients: bool  # true for stage 2
    overlap_comm: bool
    reduction_stream: Any
    params_already_reduced: list[bool]
    averaged_gradients: dict[int, list[torch.Tensor] | None]
    all_grad_tensors: dict[int, list[torch.Tensor] | None]  # from 0.17.6
    extra_large_param_to_reduce: Any
    has_moe_layers: bool
    ep_process_group: dict[str, torch.distributed.ProcessGroup]
    expert_dp_process_group: dict[str, torch.distributed.ProcessGroup]

    # With offload:
    cpu_offload: bool
    local_overflow: bool
    single_partition_of_fp32_groups: list[torch.Tensor]
    accumulated_grads_in_cpu: dict[int, torch.Tensor]  # by parameter; from 0.19.8 possibly by group

    # The one bucket of releases before 0.17.2:
    ipg_buffer: list[torch.Tensor] | None
    ipg_index: int
    params_in_ipg_bucket: list[Any]
    grads_in_ipg_bucket: list[torch.Tensor]
    elements_in_ipg_bucket: int
    ipg_bucket_has_moe_params: bool

    def scaled_global_norm(self) -> torch.Tensor: ...
    def get_gradient_for_reduction(self, param: Param) -> torch.Tensor: ...
    def get_param_comm_dtype(self, param: Param) -> torch.dtype: ...
    def get_param_gradient_attribute(self, param: Param) -> torch.Tensor: ...
    def reduce_ready_partitions_and_remove_grads(self, param: Param, i: int) -> None: ...
    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Param, i: int) -> None: ...
    def copy_grads_in_partition(self, param: Param) -> None: ...
    def set_norm_for_param_grad_in_gpu(self, param: Param) -> None: ...
    def update_overflow_tracker_for_param_grad(self, param: Param) -> None: ...
    def async_inplace_copy_grad_to_fp32_buffer_from_gpu(self, param: Param) -> None: ...
    def fill_grad_accum_attribute(self) -> None: ...
    def reset_cpu_buffers(self) -> None: ...
    def _clear_previous_reduced_grads(self) -> None: ...
    def _release_ipg_buffers(self) -> None: ...


def at_boundary(optimizer: AnyZero) -> bool:
    flag = optimizer.is_gradient_accumulation_boundary
    return bool(flag() if callable(flag) else flag)


def reduces_now(optimizer: Zero) -> bool:
    """ZeRO-2 reduces in every backward pass, and ZeRO-1 in the last of a step."""
    return optimizer.partition_gradients or at_boundary(optimizer)


def reduces_in_hooks(optimizer: Zero) -> bool:
    """In this pass. Without overlap, ZeRO-1 reduces only after it."""
    return reduces_now(optimizer) and (optimizer.partition_gradients or optimizer.overlap_comm)


def is_complete(optimizer: Zero, param: Param) -> bool:
    """It runs for every gradient, and so calls nothing."""
    gradient = param.grad_accum if optimizer.use_grad_accum_attribute else param.grad
    return gradient is not None and (TILED not in param.__dict__ or param.__dict__[TILED])


def replicas_of(optimizer: AnyZero) -> int:
    import torch.distributed as dist

    return int(dist.get_world_size(optimizer.dp_process_group))


def is_zenflow(optimizer: object) -> bool:
    """ZenFlow has its own schedule of reductions and updates, which the patches leave alone."""
    return bool(getattr(optimizer, "zenflow", False))


def offloads(optimizer: Zero) -> bool:
    return optimizer.cpu_offload and not is_zenflow(optimizer)


def uses_muon(optimizer: AnyZero) -> bool:
    """Whether ZeRO turns the sums into Muon updates as soon as a backward pass ends."""
    return "muon" in type(optimizer.optimizer).__name__.lower() and MUON_AT_STEP not in vars(optimizer)


def has_compact_sums(optimizer: Zero, param: Param) -> bool:
    """From 0.19.8, fp32 sums of half-precision gradients live in a buffer that lasts the whole step."""
    test = getattr(optimizer, "_use_compact_grad_partition_buffer", None)
    return test is not None and test(optimizer.grad_position[optimizer.get_param_id(param)][0])


def host_gradient(optimizer: Zero, param: Param) -> torch.Tensor:
    """With offload: this rank's part of the parameter's gradient, where the optimizer will read it."""
    group, _, start, length = optimizer.grad_position[optimizer.get_param_id(param)]
    return gradient_of(optimizer.single_partition_of_fp32_groups[group]).view(-1).narrow(0, start, length)


def host_sum(optimizer: Zero, param: Param) -> torch.Tensor | None:
    """With offload: the parameter's running sum over micro-batches, if DeepSpeed has made one."""
    number, sums = optimizer.get_param_id(param), optimizer.accumulated_grads_in_cpu
    slice_for = getattr(optimizer, "_get_cpu_offload_accumulator_slice", None)
    if slice_for is None:
        return sums.get(number)
    return None if sums[optimizer.grad_position[number][0]] is None else slice_for(param)


def buckets_of(optimizer: AnyZero) -> list[Any]:
    """One for each dtype. Empty before 0.17.2."""
    return list(getattr(optimizer, "ipg_buckets", {}).values())


@contextlib.contextmanager
def as_micro_batch(optimizer: AnyZero, number: int) -> Iterator[None]:
    """DeepSpeed overwrites a sum in micro-batch 0 and adds to it in any other."""
    actual, optimizer.micro_step_id = optimizer.micro_step_id, number
    try:
        yield
    finally:
        optimizer.micro_step_id = actual


def travels_in(param: Param) -> torch.dtype:
    """The dtype in which it is gathered and reduced, which `torch_autocast` lowers. It was renamed in 0.17.6."""
    return getattr(param, "comm_dtype", getattr(param, "autocast_dtype", param.dtype))
