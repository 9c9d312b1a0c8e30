"""Make ZeRO-1/2 keep the gradients of every `backward` call until `step`."""

from __future__ import annotations

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Optimizer

    from ...registry.shape import expect, words
    from . import _zero_many_backwards as handlers

    epilogue = words(expect(Optimizer, "independent_gradient_partition_epilogue", uses=["get_flat_partition"]))
    offload = words(expect(Optimizer, "copy_grads_in_partition", takes=["param"], uses=["cpu_offload"]))
    drops_device_sums = "all_grad_tensors" in epilogue and "use_grad_accum_attribute" not in epilogue
    drops_host_sums = "_offload_partition_only_param_ids" not in offload
    if not (drops_device_sums or drops_host_sums):
        raise NotNeeded("the sums are already kept until the step")
    if drops_device_sums:
        expect(Optimizer, "get_flat_partition", takes=["param_group_idx"])
        edits.wrap(Optimizer, "get_flat_partition", handlers.keep_sums)
    if drops_host_sums:
        trusts_config = "gradient_accumulation_steps" in offload
        edits.wrap(Optimizer, "copy_grads_in_partition", handlers.offload_handler(trusts_config))
    edits.wrap(Optimizer, "independent_gradient_partition_epilogue", handlers.resume_sums)
    edits.wrap(Optimizer, "step", handlers.forget_sums)


PATCH = Patch(
    id="zero-many-backwards",
    fault="ZeRO-1/2 keeps only the last of several backward calls that come before one step",
    affected="<0.20.2",
    fixed_in="0.20.2",
    install=install,
    silent=True,
    changes_numbers="with ZeRO-1/2, several backward calls before one step now all count",
    requires=("zero-accumulation", "zero-offload-unused", "zero-cleared-gradients"),
    configs=({"zero_stage": (1, 2)},),
    only_if="the script calls backward more than once before it calls step",
)
