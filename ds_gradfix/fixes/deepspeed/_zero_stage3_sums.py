"""Track, parameter by parameter, what ZeRO-3's gradient partitions hold. DeepSpeed tracks it by micro-batch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ...errors import GradfixError
from ._zero import PARTITIONS, add_zeros_to_partitions, as_micro_batch, at_boundary, listed, state_of, sums_of

_STATE = "_gradfix_partitions"


class Partitions:
    def __init__(self, optimizer: Any) -> None:
        self.params = {param.ds_id: param for group in optimizer.fp16_groups for param in group}
        self.summed: set[int] = set()  # parameters with a gradient in this step
        self.final: set[int] = set()  # those of them whose sum is where the optimizer will read it
        self.cleared: set[int] = set()  # parameters whose partition is known to be zero
        self.incomplete = False
        sums_of(optimizer).stock_drops_them = lambda optimizer: optimizer.micro_step_id == 0

    def complete(self, optimizer: Any) -> None:
        """Add zeros for the parameters that the last pass missed, except where a gradient is still in `.grad`."""
        unreduced = self._unreduced(optimizer)
        self.incomplete = bool(unreduced)
        missed = sorted(self.params.keys() - self.final - self.cleared - unreduced)
        if missed:
            unused = set(missed) - self.summed
            add_zeros_to_partitions(optimizer, [self.params[number] for number in missed])
            self.cleared |= unused

    def refuse_unreduced(self, optimizer: Any) -> None:
        lost = set()
        for number in self._unreduced(optimizer):
            param = self.params[number]
            if param.grad.any():
                lost.add(param)
            else:
                param.grad = None
        if lost:
            names = listed([name for name, param in optimizer.module.named_parameters() if param in lost])
            raise GradfixError(
                f"{names} got a gradient that ZeRO-3 never reduced, so the step would not train them. That happens in "
                "a leaf module (set_z3_leaf_modules) that is never called, or returns anything but a tensor or a "
                "tuple of tensors. Mark another module as the leaf, or none."
            )

    def _unreduced(self, optimizer: Any) -> set[int]:
        """Other parameters have a hook each, but those of a leaf module share one on the module, which may not fire."""
        in_leaves = (param for params in optimizer.leaf_parameters.values() for param in params)
        return {param.ds_id for param in in_leaves if param.grad is not None}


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
        partitions.refuse_unreduced(optimizer)
        partitions.complete(optimizer)
    return start_again(original, optimizer)


def start_again(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (partitions := _partitions(optimizer)) is not None:
        partitions.summed.clear()
        partitions.final.clear()
        partitions.incomplete = False
    return original(optimizer, *args, **kwargs)
