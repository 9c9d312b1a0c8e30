"""Let a ZeRO job go on after a backward pass that raised halfway, or that another engine ran through its model."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    import torch
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    from ...registry.shape import expect
    from ...views.clear_watch import close_every_watch
    from . import _zero_failed_backward as handlers

    expect(DeepSpeedZeroOptimizer, "reduce_ipg_grads", uses=["params_already_reduced", "extra_large_param_to_reduce"])
    expect(DeepSpeedZeroOptimizer, "_release_ipg_buffers", uses=["grads_in_partition"])
    edits.on_undo(close_every_watch)
    edits.wrap(torch.autograd, "backward", handlers.around_backward)
    edits.wrap(DeepSpeedEngine, "__init__", handlers.note_engine)
    # From 0.18.3 a pass can also start in a hook on the model's output.
    start = "_backward_prologue" if hasattr(DeepSpeedEngine, "_backward_post_hook") else None
    for name in filter(None, ("backward", start)):
        edits.wrap(DeepSpeedEngine, name, handlers.before_pass)
    edits.wrap(DeepSpeedEngine, "allreduce_gradients", handlers.finish_pass)
    edits.wrap(DeepSpeedEngine, "step", handlers.before_step)


PATCH = Patch(
    id="zero-failed-backward",
    fault="after a backward pass that raised, or that another engine ran, the next one crashes on ZeRO's buckets",
    affected="",
    install=install,
    requires=("zero-stage3-sums",),  # or the next pass would overwrite what the failed one has added
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script catches an error in backward, such as running out of memory, or trains a GAN",
)
