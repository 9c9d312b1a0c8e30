"""Make ZeRO-3's gradient partitions hold exactly the gradients of the current step."""

from __future__ import annotations

from typing import Any, Sequence

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.stage3 import PARTITIONS, Stage3, add_zeros_to_partitions, partitions_of, unreduced_in_leaves
from ....views.wrappers import as_stage3, has_stage3
from ....views.zero import as_micro_batch, at_boundary
from ..passes import events
from ..zero.tally import Tally
from . import seams


def _probe() -> None:
    seams.EPILOGUE.expect(uses=["reduce_and_partition_stream"])
    if "_fill_missing_grad_partitions" in seams.EPILOGUE.words():
        raise NotNeeded("the partitions of unused parameters are already cleared")
    seams.KEEP_GRADIENTS.expect(takes=["params_to_release"], uses=["micro_step_id", PARTITIONS])
    seams.ZERO_GRAD.expect(uses=["micro_step_id"])


class _PartitionTally(Tally):
    def __init__(self, optimizer: Stage3) -> None:
        super().__init__(PATCH)
        self.params = {param.ds_id: param for group in optimizer.fp16_groups for param in group}
        self.final: set[int] = set()  # those of `summed` whose sum is where the optimizer will read it

    def complete(self, optimizer: Stage3) -> None:
        """Add zeros for the parameters that the last pass missed, except where a gradient is still in `.grad`."""
        unreduced = {param.ds_id for param in unreduced_in_leaves(optimizer)}
        self.incomplete = bool(unreduced)
        missed = sorted(self.params.keys() - self.final - self.zeroed - unreduced)
        if missed:
            unused = set(missed) - self.summed
            for number in missed:
                if self.params[number].requires_grad or optimizer.offload_optimizer:
                    self.report_unless_zero(partitions_of(optimizer)[number])
            add_zeros_to_partitions(optimizer, [self.params[number] for number in missed])
            self.zeroed |= unused


def _start_or_add(original: Original, optimizer: Stage3, params: Sequence[Param], gradients: Any) -> Any:
    tally, partitions = _TALLY.of(optimizer), partitions_of(optimizer)
    numbers = {param.ds_id for param in params}
    fresh = tally.note_gradients(numbers)
    if at_boundary(optimizer) or not optimizer.offload_optimizer:
        tally.final |= numbers
    else:
        tally.final -= numbers
    # Stock would add to an old gradient, or overwrite one of this step.
    for number in fresh if optimizer.micro_step_id > 0 else numbers - fresh:
        if tally.params[number].requires_grad:
            tally.report_unless_zero(partitions[number])
    adding = len(fresh) < len(numbers)
    for number in fresh if adding else ():
        partitions[number].zero_()
    with as_micro_batch(optimizer, int(adding)):
        return original(optimizer, params, gradients)


def _tally_of(optimizer: Stage3) -> _PartitionTally | None:
    """None where `partition_grads` is bypassed: DeepCompile removes the hooks, and some optimizers replace it."""
    hooked = optimizer._grad_acc_hooks or optimizer._leaf_module_hooks
    return _TALLY.get(optimizer) if hooked else None


def _complete_at_boundary(original: Original, optimizer: Stage3) -> Any:
    result = original(optimizer)
    if (tally := _tally_of(optimizer)) is not None:
        tally.incomplete = True
        if at_boundary(optimizer):
            tally.complete(optimizer)
    return result


def _complete_before_step(original: Original, optimizer: Stage3) -> Any:
    """With unmanaged accumulation no backward pass is at the boundary, so the step has to complete the sums."""
    if (tally := _tally_of(optimizer)) is not None and tally.incomplete:
        tally.complete(optimizer)
    return _start_again(original, optimizer)


def _start_again(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> Any:
    if (tally := _tally_of(optimizer)) is not None:
        tally.summed.clear()
        tally.final.clear()
        tally.incomplete = False
    return original(optimizer, *args, **kwargs)


def _stock_loses_last_pass(engine: Engine) -> bool:
    optimizer = as_stage3(engine.optimizer)
    return optimizer is not None and _TALLY.get(optimizer) is not None and optimizer.micro_step_id == 0


PATCH = Patch(
    id="zero-stage3-sums",
    fault="with ZeRO-3, a parameter that a micro-batch does not use gets an old gradient",
    affected="<0.20.2",
    silent=True,
    changes_numbers="with ZeRO-3, an unused parameter no longer gets an earlier step's gradient",
    configs=({"zero_stage": (3,)},),
    only_if="some micro-batches leave a trainable parameter unused, or two backward calls have no forward between them",
    probe=_probe,
    handlers=(
        Handler(seams.KEEP_GRADIENTS, _start_or_add),
        Handler(seams.EPILOGUE, _complete_at_boundary),
        Handler(seams.BEFORE_STEP, _complete_before_step),
        Handler(seams.ZERO_GRAD, _start_again),
    ),
    listeners=(events.stock_loses_last_pass.calls(_stock_loses_last_pass, concerns=has_stage3),),
)
_TALLY = Field(PATCH.id, _PartitionTally)
