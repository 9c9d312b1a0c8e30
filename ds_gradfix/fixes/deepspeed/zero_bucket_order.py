"""Make every ZeRO-1/2 rank fill its buckets with the same parameters in the same order."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Optimizer

    from ...registry.shape import expect
    from . import _zero_bucket_order as handlers

    arrival, end = "reduce_ready_partitions_and_remove_grads", "overlapping_partition_gradients_reduce_epilogue"
    expect(Optimizer, arrival, takes=["param", "i"], uses=["reduce_independent_p_g_buckets_and_remove_grads"])
    expect(
        Optimizer, "reduce_independent_p_g_buckets_and_remove_grads", uses=["reduce_bucket_size", "reduce_ipg_grads"]
    )
    expect(Optimizer, end, uses=["independent_gradient_partition_epilogue"])
    expect(DeepSpeedEngine, "_broadcast_model", uses=["seq_data_parallel_group"])
    edits.wrap(Optimizer, arrival, handlers.wait_for_turn)
    edits.wrap(Optimizer, end, handlers.send_the_rest)
    edits.wrap(DeepSpeedEngine, "_broadcast_model", handlers.PEERS.confirm_at_start)


PATCH = Patch(
    id="zero-bucket-order",
    fault="ZeRO-1/2 ranks that use different parameters, or another order, sum unrelated gradients or hang",
    affected="",
    install=install,
    silent=True,
    changes_numbers="ZeRO-1/2 ranks that use different parameters, or another order, no longer mix up their gradients",
    upstream=(
        "https://github.com/deepspeedai/DeepSpeed/issues/2343",
        "https://github.com/deepspeedai/DeepSpeed/issues/5397",
    ),
    configs=({"zero_stage": (1, 2)},),
    only_if="the parameters that get a gradient, or their order, depend on the data",
)
