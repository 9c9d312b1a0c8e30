"""Let a ZeRO-1/2 parameter get several gradients in one backward pass, as it does under reentrant checkpoints."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Optimizer

    from ...registry.shape import expect
    from . import _zero_gradient_twice as handlers
    from ._zero import STAGE3_REDUCE

    expect(Optimizer, "reduce_ipg_grads", uses=["params_already_reduced"])
    edits.wrap(Optimizer, "reduce_ready_partitions_and_remove_grads", handlers.pass_on_once)
    edits.wrap(Optimizer, "overlapping_partition_gradients_reduce_epilogue", handlers.send_repeated)
    edits.wrap(DeepSpeedZeroOptimizer_Stage3, STAGE3_REDUCE, handlers.name_repeated)
    edits.wrap(DeepSpeedEngine, "_broadcast_model", handlers.PEERS.confirm_at_start)


PATCH = Patch(
    id="zero-gradient-twice",
    fault='ZeRO-2 raises "Gradient computed twice" for a parameter that two reentrant checkpoints use',
    affected="",
    install=install,
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/988",),
    requires=("zero-bucket-order", "zero-many-backwards", "zero-failed-backward"),
    configs=({"zero_stage": (2,)},),
    only_if="a parameter is used inside a reentrant checkpoint and also in another, or outside it",
)
