"""Let a script drop a backward pass by clearing the gradients, also after ZeRO has moved them into its sums."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect
    from ...views.clear_watch import close_every_watch
    from . import _zero_cleared_gradients as handlers

    expect(DeepSpeedEngine, "allreduce_gradients", uses=["overlapping_partition_gradients_reduce_epilogue"])
    expect(DeepSpeedEngine, "is_gradient_accumulation_boundary", uses=["_is_gradient_accumulation_boundary"])
    edits.on_undo(close_every_watch)
    # From 0.18.3 a pass can also start in a hook on the model's output.
    start = "_backward_prologue" if hasattr(DeepSpeedEngine, "_backward_post_hook") else None
    for name in filter(None, ("backward", start)):
        edits.wrap(DeepSpeedEngine, name, handlers.before_pass)
    edits.wrap(DeepSpeedEngine, "allreduce_gradients", handlers.after_pass)
    edits.wrap(DeepSpeedEngine, "step", handlers.around_step)
    edits.wrap(DeepSpeedEngine, "load_checkpoint", handlers.after_load)
    edits.wrap(DeepSpeedEngine, "destroy", handlers.before_destroy)


PATCH = Patch(
    id="zero-cleared-gradients",
    fault="zero_grad() after a backward pass does not reach ZeRO's sums, so a dropped batch is applied",
    affected="",
    install=install,
    silent=True,
    changes_numbers="with ZeRO, a backward pass that is cleared before its step no longer counts",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/6554",),
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script clears gradients between two backward passes of one step, as a GAN does",
)
