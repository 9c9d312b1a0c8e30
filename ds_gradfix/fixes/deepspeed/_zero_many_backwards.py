"""Carry ZeRO-1/2's sums past a backward pass that DeepSpeed took for the last of its step."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ...errors import GradfixError
from ._zero import at_boundary, has_compact_sums, host_gradient, is_zenflow, state_of, sums_of, uses_muon

_STATE = "_gradfix_carried_sums"


class Carried:
    def __init__(self, optimizer: Any) -> None:
        self.sums: dict[int, Any] = {}  # by parameter group; the same storage as the gradients that `step` reads
        self.in_epilogue = False


def resume_sums(original: Callable[..., Any], optimizer: Any) -> Any:
    if is_zenflow(optimizer):
        return original(optimizer)
    carried = state_of(optimizer, _STATE, Carried)
    # A script that clears the gradients takes away those that `step` would read.
    carried.sums = {group: sums for group, sums in carried.sums.items() if optimizer.averaged_gradients.get(group)}
    if carried.sums:
        if uses_muon(optimizer):
            raise GradfixError(
                "backward was called again before step, but ZeRO has already turned the gradients into Muon updates. "
                "Call engine.set_gradient_accumulation_boundary(False) before every backward call but the last."
            )
        optimizer.all_grad_tensors.update(carried.sums)
        carried.sums = {}
    carried.in_epilogue = True
    try:
        result = original(optimizer)
    finally:
        carried.in_epilogue = False
    dropped = bool(carried.sums) or (optimizer.cpu_offload and at_boundary(optimizer))
    sums_of(optimizer).stock_drops_them = lambda _: dropped
    if carried.sums and optimizer.use_grad_accum_attribute:
        for param in optimizer.param_dict.values():
            param.grad_accum = None  # it is in the sums now, and the next pass would count it again
    return result


def keep_sums(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    carried = vars(optimizer).get(_STATE)
    if carried is not None and carried.in_epilogue:
        group = kwargs["param_group_idx"]
        carried.sums[group] = optimizer.all_grad_tensors[group]
    return original(optimizer, *args, **kwargs)


def offload_handler(trusts_config: bool) -> Callable[..., Any]:
    """`trusts_config`: this release keeps no host sum if the config has one accumulation step."""

    def add_to_host_gradient(original: Callable[..., Any], optimizer: Any, param: Any, *args: Any) -> Any:
        if not optimizer.cpu_offload or is_zenflow(optimizer):
            return original(optimizer, param, *args)
        # DeepSpeed records a norm when it hands a gradient to the host optimizer, and clears the norms at each step.
        handed_over = optimizer.get_param_id(param) in optimizer.norm_for_param_grads
        unsummed = trusts_config and optimizer.gradient_accumulation_steps == 1 and not at_boundary(optimizer)
        if not (handed_over or unsummed) or has_compact_sums(optimizer, param):
            return original(optimizer, param, *args)
        if handed_over:
            _, start, _, length = optimizer.grad_position[optimizer.get_param_id(param)]
            ours = optimizer.get_param_gradient_attribute(param).data.view(-1).narrow(0, start, length)
            ours.add_(host_gradient(optimizer, param).to(ours.device, non_blocking=True))
        return _hand_over(optimizer, param)

    return add_to_host_gradient


@torch.no_grad()
def _hand_over(optimizer: Any, param: Any) -> None:
    optimizer.set_norm_for_param_grad_in_gpu(param)
    track_overflow = getattr(optimizer, "update_offload_overflow_tracker_for_param_grad", None)
    (track_overflow or optimizer.update_overflow_tracker_for_param_grad)(param)
    optimizer.async_inplace_copy_grad_to_fp32_buffer_from_gpu(param)


def forget_sums(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    vars(optimizer).pop(_STATE, None)  # first, so that `step` can free the gradients as it goes
    return original(optimizer, *args, **kwargs)
