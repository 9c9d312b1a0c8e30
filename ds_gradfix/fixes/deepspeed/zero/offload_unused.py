"""Give ZeRO-1/2 with optimizer offload the right gradient for a parameter that some micro-batches do not use."""

from __future__ import annotations

from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.parameter import Param
from ....views.zero import Zero, as_micro_batch, at_boundary, host_gradient, host_sum, offloads
from . import seams
from .gradients import give_zero_gradient
from .tally import Tally


def _probe() -> None:
    seams.EPILOGUE.expect(uses=["cpu_offload"])
    seams.RESET_HOST.expect(uses=["norm_for_param_grads"])
    if "_publish_unpublished_offload_grads" in seams.EPILOGUE.words() and "zero_" in seams.RESET_HOST.words():
        raise NotNeeded("the host gradients are already completed and cleared at each step")
    seams.KEEP_GRADIENT.expect(takes=["param"], uses=["async_accumulate_grad_in_cpu_via_gpu"])


def _complete(optimizer: Zero, tally: Tally) -> None:
    """Bring up to date the host gradients that the last backward pass did not write."""
    tally.incomplete = False
    for params in optimizer.params_in_partition:
        for param in params:
            number = optimizer.get_param_id(param)
            if number in optimizer.norm_for_param_grads or number in tally.zeroed:
                continue
            if number in tally.summed:
                tally.report_unless_zero(host_sum(optimizer, param))
                give_zero_gradient(optimizer, param)
                with as_micro_batch(optimizer, 1):
                    optimizer.copy_grads_in_partition(param)
            else:
                tally.report_unless_zero(host_gradient(optimizer, param))
                host_gradient(optimizer, param).zero_()
                tally.zeroed.add(number)


def _start_or_add(original: Original, optimizer: Zero, param: Param, *args: Any) -> Any:
    tally = _TALLY.of(optimizer)
    if tally.note_gradients({optimizer.get_param_id(param)}) and optimizer.micro_step_id > 0:
        tally.report_unless_zero(host_sum(optimizer, param))
        with as_micro_batch(optimizer, 0):
            return original(optimizer, param, *args)
    return original(optimizer, param, *args)


def _complete_at_boundary(original: Original, optimizer: Zero) -> Any:
    result = original(optimizer)
    tally = _TALLY.of(optimizer)
    tally.incomplete = True
    if at_boundary(optimizer):
        _complete(optimizer, tally)
    return result


def _complete_before_step(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    """With unmanaged accumulation no backward pass is at the boundary, so the step has to complete the sums."""
    if (tally := _TALLY.of(optimizer)).incomplete:
        _complete(optimizer, tally)
    return original(optimizer, *args, **kwargs)


def _start_next_step(original: Original, optimizer: Zero) -> Any:
    _TALLY.of(optimizer).summed.clear()
    # 0.19.8 and 0.19.9 keep fp32 sums here, and do not drop them after an overflow.
    optimizer.averaged_gradients.update(dict.fromkeys(optimizer.averaged_gradients))
    return original(optimizer)


PATCH = Patch(
    id="zero-offload-unused",
    fault="with ZeRO-1/2 and optimizer offload, a parameter that a micro-batch does not use gets an old gradient",
    affected="<0.20.2",
    silent=True,
    changes_numbers="with ZeRO-1/2 and offload, an unused parameter no longer gets an earlier step's gradient",
    requires=("zero-offload-accumulation",),
    configs=({"zero_stage": (1, 2), "offload": (True,)},),
    only_if="some micro-batches leave a trainable parameter unused",
    probe=_probe,
    handlers=(
        Handler(seams.KEEP_GRADIENT, _start_or_add, concerns=offloads),
        Handler(seams.EPILOGUE, _complete_at_boundary, concerns=offloads),
        Handler(seams.STEP, _complete_before_step, concerns=offloads),
        Handler(seams.RESET_HOST, _start_next_step, concerns=offloads),
    ),
)
_TALLY = Field(PATCH.id, lambda optimizer: Tally(PATCH))
