"""Make ZeRO-3's gradient partitions hold exactly the gradients of the current step."""

from __future__ import annotations

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer

    from ...registry.shape import expect, words
    from . import _zero_stage3_sums as handlers
    from ._zero import PARTITIONS

    epilogue = expect(Optimizer, "independent_gradient_partition_epilogue", uses=["reduce_and_partition_stream"])
    if "_fill_missing_grad_partitions" in words(epilogue):
        raise NotNeeded("the partitions of unused parameters are already cleared")
    expect(Optimizer, "partition_grads", takes=["params_to_release"], uses=["micro_step_id", PARTITIONS])
    expect(Optimizer, "zero_grad", uses=["micro_step_id"])
    edits.wrap(Optimizer, "partition_grads", handlers.start_or_add)
    edits.wrap(Optimizer, "independent_gradient_partition_epilogue", handlers.complete_at_boundary)
    edits.wrap(Optimizer, "_pre_step", handlers.complete_before_step)
    edits.wrap(Optimizer, "zero_grad", handlers.start_again)


PATCH = Patch(
    id="zero-stage3-sums",
    fault="with ZeRO-3, a parameter that a micro-batch does not use gets an old gradient",
    affected="<0.20.2",
    fixed_in="0.20.2",
    install=install,
    silent=True,
    changes_numbers="with ZeRO-3, an unused parameter no longer gets an earlier step's gradient",
    requires=("zero-cleared-gradients",),
    configs=({"zero_stage": (3,)},),
    only_if="some micro-batches leave a trainable parameter unused, or two backward calls have no forward between them",
)
