"""What the ZeRO patches need from DeepSpeed's optimizers, in one form for every release."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence, TypeVar

import torch
from deepspeed.accelerator import get_accelerator

if TYPE_CHECKING:
    from ...views.clear_watch import ClearWatch

State = TypeVar("State")
Send = Callable[[Any, Any, int], Any]  # puts a gradient in a ZeRO-1/2 bucket: (optimizer, parameter, group number)
STAGE3_REDUCE = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
_MOST_NAMES = 4


class PassState:
    """A patch's record that follows a backward pass from its first gradient to its last."""

    def forget_pass(self) -> None:
        """The pass has raised, and its gradients are gone."""
        raise NotImplementedError


class Sums:
    """What the patches know about the gradients that an optimizer holds until its step."""

    def __init__(self, optimizer: Any) -> None:
        self.watch: ClearWatch | None = None  # since the last pass, until its step
        self.awaits_step = False  # whether a clear would drop what the last finished pass has added
        self.unfinished: ClearWatch | None = None  # since a pass that the engine did not finish
        self.in_own_pass = self.own_pass_failed = False
        # Whether unpatched DeepSpeed would lose the last pass when another starts. It settles a clear that is in doubt.
        self.stock_drops_them: Callable[[Any], bool] = lambda optimizer: False
        self.has_warned = False


def state_of(optimizer: Any, name: str, create: Callable[[Any], State]) -> State:
    """A patch's record for one optimizer. Made at first use, so a patch can be turned on after `initialize`."""
    held = vars(optimizer)
    if name not in held:
        held[name] = create(optimizer)
    return held[name]


def sums_of(optimizer: Any) -> Sums:
    return state_of(optimizer, "_gradfix_sums", Sums)


def at_boundary(optimizer: Any) -> bool:
    flag = optimizer.is_gradient_accumulation_boundary
    return bool(flag() if callable(flag) else flag)


def reduces_now(optimizer: Any) -> bool:
    """ZeRO-2 reduces in every backward pass, and ZeRO-1 in the last of a step."""
    return optimizer.partition_gradients or at_boundary(optimizer)


def is_complete(optimizer: Any, param: Any) -> bool:
    """Tiled layers call the hook for each tile, and mark all but the last as not ready."""
    return getattr(param, "ds_grad_is_ready", True) and optimizer.get_param_gradient_attribute(param) is not None


def is_zenflow(optimizer: Any) -> bool:
    """ZenFlow has its own schedule of reductions and updates, which the patches leave alone."""
    return bool(getattr(optimizer, "zenflow", False))


def uses_muon(optimizer: Any) -> bool:
    return "muon" in type(optimizer.optimizer).__name__.lower()


def has_compact_sums(optimizer: Any, param: Any) -> bool:
    """From 0.19.8, fp32 sums of half-precision gradients live in a buffer that lasts the whole step."""
    test = getattr(optimizer, "_use_compact_grad_partition_buffer", None)
    return test is not None and test(optimizer.grad_position[optimizer.get_param_id(param)][0])


def give_zero_gradient(optimizer: Any, param: Any) -> None:
    if optimizer.use_grad_accum_attribute:
        param.grad_accum = param.new_zeros(param.shape, dtype=optimizer.gradient_accumulation_dtype)
    else:
        param.grad = param.new_zeros(param.shape)


def host_gradient(optimizer: Any, param: Any) -> torch.Tensor:
    """With ZeRO-1/2 offload: this rank's part of the parameter's gradient, where the optimizer will read it."""
    group, _, start, length = optimizer.grad_position[optimizer.get_param_id(param)]
    return optimizer.single_partition_of_fp32_groups[group].grad.view(-1).narrow(0, start, length)


def open_buckets(optimizer: Any) -> None:
    """Allocate the ZeRO-1/2 buckets, as the start of a backward pass would. Does nothing if they are there."""
    allocate = getattr(optimizer, "setup_buckets", None) or getattr(optimizer, "backward_prologue", None)
    if allocate is not None:
        allocate()
    elif optimizer.contiguous_gradients and optimizer.ipg_buffer is None:  # up to 0.16.4 only `backward` does it
        shape = (2 if optimizer.overlap_comm else 1, optimizer.reduce_bucket_size)
        buffers = torch.empty(shape, dtype=optimizer.dtype, device=get_accelerator().current_device_name())
        optimizer.ipg_buffer, optimizer.ipg_index = list(buffers), 0
        optimizer.micro_step_id += 1


def stage3_bucket(optimizer: Any, arguments: Sequence[Any]) -> list[Any]:
    """The parameters that `STAGE3_REDUCE` reduces when it is called with these arguments."""
    by_dtype = getattr(optimizer, "ipg_buckets", None)
    return optimizer.params_in_ipg_bucket if by_dtype is None else by_dtype[arguments[0]].params


def add_zeros_to_partitions(optimizer: Any, params: Sequence[Any]) -> None:
    """With ZeRO-3: pass zeros through DeepSpeed's own code, which also updates any host or NVMe copy, and the norm."""
    accelerator = get_accelerator()
    with accelerator.stream(optimizer.reduce_and_partition_stream):
        for param in params:
            zeros = torch.zeros_like(
                getattr(optimizer, PARTITIONS)[param.ds_id], device=accelerator.current_device_name()
            )
            param.grad = torch.empty_like(param)  # older releases expect one to release
            optimizer.partition_grads([param], [zeros])
    if not accelerator.resolves_data_dependency():
        optimizer.reduce_and_partition_stream.synchronize()


@contextlib.contextmanager
def as_micro_batch(optimizer: Any, number: int) -> Iterator[None]:
    """DeepSpeed overwrites a sum in micro-batch 0 and adds to it in any other."""
    actual, optimizer.micro_step_id = optimizer.micro_step_id, number
    try:
        yield
    finally:
        optimizer.micro_step_id = actual


def least_over_ranks(values: Sequence[int], group: Any = None) -> list[int]:
    """One small collective, for which the host waits."""
    if torch.distributed.get_world_size(group) == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device=get_accelerator().current_device_name())
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, group)
    return tensor.tolist()


def ranks_in(group: Any) -> tuple[int, ...]:
    return tuple(torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD))


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
