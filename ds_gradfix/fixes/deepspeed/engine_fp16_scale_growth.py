"""Let the dynamic loss scale grow after the step has removed it from the gradients, not before."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from ._fp16_wrappers import WRAPPERS
    from ._scale_growth import grow_after_step

    for kind in WRAPPERS:
        grow_after_step(edits, kind, "skip")


PATCH = Patch(
    id="engine-fp16-scale-growth",
    fault="fp16 without ZeRO halves the gradients of every step at which the dynamic loss scale grows",
    affected="",
    install=install,
    silent=True,
    changes_numbers="with fp16 and no ZeRO, a step at which the loss scale grows gets its whole gradient",
    configs=({"precision": ("fp16",), "zero_stage": (0,), "dynamic_loss_scale": (True,)},),
)
