"""Track, parameter by parameter, what ZeRO-1/2's host buffers hold. DeepSpeed tracks it by micro-batch."""

from __future__ import annotations

from typing import Any, Callable

from ._zero import as_micro_batch, at_boundary, give_zero_gradient, host_gradient, is_zenflow, state_of


class HostBuffers:
    def __init__(self, optimizer: Any) -> None:
        self.summed: set[int] = set()  # parameters with a gradient in this step
        self.cleared: set[int] = set()  # parameters whose host gradient is known to be zero
        self.incomplete = False

    def complete(self, optimizer: Any) -> None:
        """Bring up to date the host gradients that the last backward pass did not write."""
        self.incomplete = False
        for params in optimizer.params_in_partition:
            for param in params:
                number = optimizer.get_param_id(param)
                if number in optimizer.norm_for_param_grads or number in self.cleared:
                    continue
                if number in self.summed:
                    give_zero_gradient(optimizer, param)
                    with as_micro_batch(optimizer, 1):
                        optimizer.copy_grads_in_partition(param)
                else:
                    host_gradient(optimizer, param).zero_()
                    self.cleared.add(number)


def _buffers(optimizer: Any) -> HostBuffers | None:
    if not optimizer.cpu_offload or is_zenflow(optimizer):
        return None
    return state_of(optimizer, "_gradfix_host_buffers", HostBuffers)


def start_or_add(original: Callable[..., Any], optimizer: Any, param: Any, *args: Any) -> Any:
    buffers = _buffers(optimizer)
    if buffers is not None and (number := optimizer.get_param_id(param)) not in buffers.summed:
        buffers.summed.add(number)
        buffers.cleared.discard(number)
        if optimizer.micro_step_id > 0:
            with as_micro_batch(optimizer, 0):
                return original(optimizer, param, *args)
    return original(optimizer, param, *args)


def complete_at_boundary(original: Callable[..., Any], optimizer: Any) -> Any:
    result = original(optimizer)
    if (buffers := _buffers(optimizer)) is not None:
        buffers.incomplete = True
        if at_boundary(optimizer):
            buffers.complete(optimizer)
    return result


def complete_before_step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """With unmanaged accumulation, no backward pass is at the boundary."""
    if (buffers := _buffers(optimizer)) is not None and buffers.incomplete:
        buffers.complete(optimizer)
    return original(optimizer, *args, **kwargs)


def start_next_step(original: Callable[..., Any], optimizer: Any) -> Any:
    if (buffers := _buffers(optimizer)) is not None:
        buffers.summed.clear()
        # 0.19.8 and 0.19.9 keep fp32 sums here, and do not drop them after an overflow.
        optimizer.averaged_gradients.update(dict.fromkeys(optimizer.averaged_gradients))
    return original(optimizer)
