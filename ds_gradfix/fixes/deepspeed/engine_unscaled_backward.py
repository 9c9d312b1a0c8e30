"""Refuse a direct `loss.backward()` that lacks the static loss scale, as DeepSpeed does for a dynamic one."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect
    from ._clear_watch import close_every_watch
    from ._unscaled_passes import UnscaledPasses

    expect(DeepSpeedEngine, "_backward_post_hook", uses=["needs_scaler", "_manual_backward_expected"])
    passes = UnscaledPasses()
    edits.on_undo(close_every_watch)
    edits.wrap(DeepSpeedEngine, "backward", passes.note_scaling)
    edits.wrap(DeepSpeedEngine, "scale", passes.note_scaling)
    edits.wrap(DeepSpeedEngine, "_backward_prologue", passes.before_pass)
    edits.wrap(DeepSpeedEngine, "_backward_post_hook", passes.after_pass)
    edits.wrap(DeepSpeedEngine, "_take_model_step", passes.before_step)


PATCH = Patch(
    id="engine-unscaled-backward",
    fault="with a static fp16 loss scale, a plain loss.backward() gives gradients that are too small by that scale",
    affected=">=0.18.3",
    install=install,
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (1, 2, 3), "dynamic_loss_scale": (False,)},),
    only_if="the script calls loss.backward() without engine.scale",
)
