"""Give ZeRO-1/2 with optimizer offload the right gradient for a parameter that some micro-batches do not use."""

from __future__ import annotations

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Optimizer

    from ...registry.shape import expect, words
    from . import _zero_offload_unused as handlers

    epilogue = expect(Optimizer, "independent_gradient_partition_epilogue", uses=["cpu_offload"])
    reset = expect(Optimizer, "reset_cpu_buffers", uses=["norm_for_param_grads"])
    if "_publish_unpublished_offload_grads" in words(epilogue) and "zero_" in words(reset):
        raise NotNeeded("the host gradients are already completed and cleared at each step")
    expect(Optimizer, "copy_grads_in_partition", takes=["param"], uses=["async_accumulate_grad_in_cpu_via_gpu"])
    edits.wrap(Optimizer, "copy_grads_in_partition", handlers.start_or_add)
    edits.wrap(Optimizer, "independent_gradient_partition_epilogue", handlers.complete_at_boundary)
    edits.wrap(Optimizer, "step", handlers.complete_before_step)
    edits.wrap(Optimizer, "reset_cpu_buffers", handlers.start_next_step)


PATCH = Patch(
    id="zero-offload-unused",
    fault="with ZeRO-1/2 and optimizer offload, a parameter that a micro-batch does not use gets an old gradient",
    affected="<0.20.2",
    fixed_in="0.20.2",
    install=install,
    silent=True,
    changes_numbers="with ZeRO-1/2 and offload, an unused parameter no longer gets an earlier step's gradient",
    requires=("zero-offload-accumulation",),
    configs=({"zero_stage": (1, 2), "offload": (True,)},),
    only_if="some micro-batches leave a trainable parameter unused",
)
