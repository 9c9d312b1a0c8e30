"""Hand ZeRO gradients that autograd did not: zeros, or those that a patch has held back."""

from __future__ import annotations

from typing import Any, Callable

from ....views.parameter import Param
from ....views.zero import Zero

Send = Callable[[Zero, Any, int], Any]  # puts a gradient in a ZeRO-1/2 bucket: (optimizer, parameter, group number)


def give_zero_gradient(optimizer: Zero, param: Param) -> None:
    if optimizer.use_grad_accum_attribute:
        param.grad_accum = param.new_zeros(param.shape, dtype=optimizer.gradient_accumulation_dtype)
    else:
        param.grad = param.new_zeros(param.shape)


def open_buckets(optimizer: Zero) -> None:
    """Allocate the buckets, as the start of a backward pass would. Does nothing if they are there."""
    import torch
    from deepspeed.accelerator import get_accelerator

    allocate = getattr(optimizer, "setup_buckets", None) or getattr(optimizer, "backward_prologue", None)
    if allocate is not None:
        allocate()
    elif optimizer.contiguous_gradients and optimizer.ipg_buffer is None:  # up to 0.16.4 only `backward` does it
        shape = (2 if optimizer.overlap_comm else 1, optimizer.reduce_bucket_size)
        buffers = torch.empty(shape, dtype=optimizer.dtype, device=get_accelerator().current_device_name())
        optimizer.ipg_buffer, optimizer.ipg_index = list(buffers), 0
        optimizer.micro_step_id += 1
