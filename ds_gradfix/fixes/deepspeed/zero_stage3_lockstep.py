"""Stop with an error that names the parameters when ZeRO-3 ranks run different modules."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer

    from ...registry.shape import expect
    from . import _zero_stage3_lockstep as lockstep
    from ._zero import STAGE3_REDUCE

    gather = "_PartitionedParameterCoordinator__all_gather_params"
    expect(Coordinator, gather, takes=["params"])
    expect(Coordinator, "trace_prologue", takes=["sub_module"], uses=["_invalidate_trace"])
    expect(Coordinator, "reset_step", uses=["assert_ints_same_as_other_ranks"])
    expect(Optimizer, STAGE3_REDUCE, uses=["partition_grads", "reduce_scatter"])
    edits.wrap(Optimizer, "__init__", lockstep.confirm_peers)
    edits.wrap(Coordinator, gather, lockstep.before_gather)
    edits.wrap(Coordinator, "trace_prologue", lockstep.before_module)
    edits.wrap(Coordinator, "reset_step", lockstep.before_pass)
    edits.wrap(Optimizer, STAGE3_REDUCE, lockstep.before_reduce)
    edits.wrap(Optimizer, "_pre_step", lockstep.before_step)


PATCH = Patch(
    id="zero-stage3-lockstep",
    fault="ZeRO-3 ranks that run different modules hang, or mix the shards of different parameters",
    affected="",
    install=install,
    silent=True,
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7170",),
    configs=({"zero_stage": (3,)},),
    only_if="the modules that run depend on the data; the patch then gives an error, and cannot make the job run",
)
