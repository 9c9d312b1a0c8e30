"""Make a direct `loss.backward()` give the gradients that `engine.backward(loss)` should."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    import torch
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.utils import OutputBackwardHookManager

    from ...registry.shape import expect
    from . import _direct_backward
    from ._output_hooks import MUTABLE_HOOKS
    from ._prologue import SINGLE_PROLOGUE

    expect(DeepSpeedEngine, "_backward_prologue_per_tensor", uses=["gradient_accumulation_steps"])
    expect(DeepSpeedEngine, "_backward_prologue", uses=["_support_torch_style_backward"])
    expect(DeepSpeedEngine, "_backward_post_hook", uses=["_running_engine_backward", "_backward_epilogue"])
    expect(DeepSpeedEngine, "scale", lacks=["gradient_accumulation_steps"])
    MUTABLE_HOOKS.join(edits)
    SINGLE_PROLOGUE.join(edits)
    edits.wrap(DeepSpeedEngine, "__init__", _direct_backward.note_engine)
    edits.wrap(DeepSpeedEngine, "destroy", _direct_backward.forget_engine)
    edits.wrap(DeepSpeedEngine, "allreduce_gradients", _direct_backward.note_reduction)
    edits.wrap(DeepSpeedEngine, "step", _direct_backward.reduce_before_step)
    edits.wrap(OutputBackwardHookManager, "register_hooks_on_outputs", _direct_backward.note_forward)
    edits.wrap(torch.autograd, "backward", _direct_backward.backward)


PATCH = Patch(
    id="engine-direct-backward",
    fault="loss.backward() divides gradients by the accumulation steps twice or never, or leaves them unreduced",
    affected=">=0.18.3",
    install=install,
    silent=True,
    changes_numbers="after a direct loss.backward(), every gradient is divided by the accumulation steps once",
    requires=("zero-cleared-gradients",),  # a pass that DeepSpeed used to overlook now reaches the sums
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script calls loss.backward() itself, and the model returns anything but one tensor from one call",
)
