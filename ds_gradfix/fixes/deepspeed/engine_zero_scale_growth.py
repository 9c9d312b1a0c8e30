"""Under ZeRO too, let the dynamic loss scale grow only after the step has removed it from the gradients."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero import stage3, stage_1_and_2

    from ._scale_growth import grow_after_step

    for kind in (stage_1_and_2.DeepSpeedZeroOptimizer, stage3.DeepSpeedZeroOptimizer_Stage3):
        grow_after_step(edits, kind, "has_overflow")


PATCH = Patch(
    id="engine-zero-scale-growth",
    fault="fp16 with ZeRO halves the gradients of every step at which the dynamic loss scale grows",
    affected="",
    install=install,
    silent=True,
    changes_numbers="with fp16 and ZeRO, a step at which the loss scale grows gets its whole gradient",
    configs=({"precision": ("fp16",), "zero_stage": (1, 2, 3), "dynamic_loss_scale": (True,)},),
)
