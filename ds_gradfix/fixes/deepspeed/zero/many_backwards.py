"""Carry ZeRO-1/2's sums past a backward pass that DeepSpeed took for the last of its step."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import has_zero12
from ....views.zero import Zero, at_boundary, has_compact_sums, host_gradient, is_zenflow, offloads, uses_muon
from ..passes import events
from . import seams


def _drops_device_sums() -> bool:
    words = seams.EPILOGUE.words()
    return "all_grad_tensors" in words and "use_grad_accum_attribute" not in words


def _drops_host_sums() -> bool:
    return "_offload_partition_only_param_ids" not in seams.KEEP_GRADIENT.words()


def _probe() -> None:
    seams.EPILOGUE.expect(uses=["get_flat_partition"])
    seams.KEEP_GRADIENT.expect(takes=["param"], uses=["cpu_offload"])
    if _drops_device_sums():
        seams.FLAT_PARTITION.expect(takes=["param_group_idx"])
    elif not _drops_host_sums():
        raise NotNeeded("the sums are already kept until the step")


class _Carried:
    def __init__(self, optimizer: Zero) -> None:
        self.sums: dict[int, Any] = {}  # by parameter group; the same storage as the gradients that `step` reads
        self.in_epilogue = self.stock_loses_them = False


def _resume_sums(original: Original, optimizer: Zero) -> Any:
    carried = _CARRIED.of(optimizer)
    # A script that clears the gradients takes away those that `step` would read.
    carried.sums = {group: sums for group, sums in carried.sums.items() if optimizer.averaged_gradients.get(group)}
    if carried.sums:
        if uses_muon(optimizer):
            PATCH.acted()
            raise GradfixError(
                "backward was called again before step, but ZeRO has already turned the gradients into Muon updates. "
                "Call engine.set_gradient_accumulation_boundary(False) before every backward call but the last."
            )
        PATCH.changed_results()
        optimizer.all_grad_tensors.update(carried.sums)
        carried.sums = {}
    carried.in_epilogue = True
    try:
        result = original(optimizer)
    finally:
        carried.in_epilogue = False
    carried.stock_loses_them = bool(carried.sums) or (optimizer.cpu_offload and at_boundary(optimizer))
    if carried.sums and optimizer.use_grad_accum_attribute:
        for param in optimizer.param_dict.values():
            param.grad_accum = None  # it is in the sums now, and the next pass would count it again
    return result


def _stock_loses_last_pass(engine: Engine) -> bool:
    carried = _CARRIED.get(engine.optimizer)
    return carried is not None and carried.stock_loses_them


def _keep_sums(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    carried = _CARRIED.get(optimizer)
    if carried is not None and carried.in_epilogue:
        group = kwargs["param_group_idx"]
        carried.sums[group] = optimizer.all_grad_tensors[group]
    return original(optimizer, *args, **kwargs)


def _add_to_host_gradient(original: Original, optimizer: Zero, param: Param, *args: Any) -> Any:
    # DeepSpeed records a norm when it hands a gradient to the host optimizer, and clears the norms at each step.
    handed_over = optimizer.get_param_id(param) in optimizer.norm_for_param_grads
    if not (handed_over or (_KEEPS_NO_HOST_SUM.of(optimizer) and not at_boundary(optimizer))):
        return original(optimizer, param, *args)
    if has_compact_sums(optimizer, param):
        return original(optimizer, param, *args)
    PATCH.changed_results(on_every_rank=False)
    if handed_over:
        _, start, _, length = optimizer.grad_position[optimizer.get_param_id(param)]
        ours = optimizer.get_param_gradient_attribute(param).data.view(-1).narrow(0, start, length)
        ours.add_(host_gradient(optimizer, param).to(ours.device, non_blocking=True))
    return _hand_over(optimizer, param)


def _keeps_no_host_sum(optimizer: Zero) -> bool:
    """Some releases keep no running sum on the host if the config has one accumulation step."""
    return optimizer.gradient_accumulation_steps == 1 and seams.KEEP_GRADIENT.used("gradient_accumulation_steps")


def _hand_over(optimizer: Zero, param: Param) -> None:
    import torch

    track_overflow = getattr(optimizer, "update_offload_overflow_tracker_for_param_grad", None)
    with torch.no_grad():
        optimizer.set_norm_for_param_grad_in_gpu(param)
        (track_overflow or optimizer.update_overflow_tracker_for_param_grad)(param)
        optimizer.async_inplace_copy_grad_to_fp32_buffer_from_gpu(param)


def _forget_sums(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    _CARRIED.drop(optimizer)  # first, so that `step` can free the gradients as it goes
    return original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="zero-many-backwards",
    fault="ZeRO-1/2 keeps only the last of several backward calls that come before one step",
    affected="<0.20.2",
    silent=True,
    changes_numbers="with ZeRO-1/2, several backward calls before one step now all count",
    requires=("zero-accumulation", "zero-offload-unused"),
    configs=({"zero_stage": (1, 2)},),
    only_if="the script calls backward more than once before it calls step",
    probe=_probe,
    handlers=(
        Handler(seams.FLAT_PARTITION, _keep_sums, needed=_drops_device_sums),
        Handler(seams.KEEP_GRADIENT, _add_to_host_gradient, needed=_drops_host_sums, concerns=offloads),
        Handler(seams.EPILOGUE, _resume_sums, concerns=lambda optimizer: not is_zenflow(optimizer)),
        Handler(seams.STEP, _forget_sums),
    ),
    listeners=(events.stock_loses_last_pass.calls(_stock_loses_last_pass, concerns=has_zero12),),
)
_CARRIED = Field(PATCH.id, _Carried)
_KEEPS_NO_HOST_SUM = Field(PATCH.id, _keeps_no_host_sum)
