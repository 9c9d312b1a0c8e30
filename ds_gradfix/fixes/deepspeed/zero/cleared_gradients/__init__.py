"""Let a script drop a backward pass by clearing the gradients, also after ZeRO has moved them into its sums."""

from __future__ import annotations

from .....registry import Handler, Patch, Target, lazy_module
from ...checkpoint import seams as checkpoint_seams
from ...engine import seams
from ..sums import KNOWN_SUMS

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    seams.REDUCE.expect(uses=["overlapping_partition_gradients_reduce_epilogue"])
    Target(f"{seams.ENGINE}.is_gradient_accumulation_boundary").expect(uses=["_is_gradient_accumulation_boundary"])


PATCH = Patch(
    id="zero-cleared-gradients",
    fault="zero_grad() after a backward pass does not reach ZeRO's sums, so a dropped batch is applied",
    affected="",
    silent=True,
    changes_numbers="with ZeRO, a backward pass that is cleared before its step no longer counts",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/6554",),
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}),
    only_if="the script clears gradients between two backward passes of one step, as a GAN does",
    probe=_probe,
    handlers=(
        Handler(seams.BACKWARD, _handlers.around_backward),
        # From 0.18.3 a pass can also start and end in hooks.
        Handler(seams.PROLOGUE, _handlers.before_pass, needed=seams.POST_HOOK.exists),
        Handler(seams.EPILOGUE, _handlers.after_unreduced_pass, needed=seams.POST_HOOK.exists),
        Handler(seams.REDUCE, _handlers.after_pass),
        Handler(seams.STEP, _handlers.around_step),
        Handler(checkpoint_seams.LOAD, _handlers.after_load),
    ),
    shares=(KNOWN_SUMS,),
)
