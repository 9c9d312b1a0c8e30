"""Stop the half-precision wrappers from taking an optimizer step while they are being built."""

from __future__ import annotations

import functools

from ....registry import Handler, NotNeeded, Original, Patch, Seam, Target
from ....views.optimizers import Fp16Optimizer
from . import seams

_SEAMS = (seams.FUSED_CREATE_STATE, seams.UNFUSED_CREATE_STATE)
_FELT_BY = ("weight_decay", "betas", "dampening", "lr_decay")  # the settings under which a step of zeros leaves a trace


def _takes_a_step(seam: Seam) -> bool:
    return seam.exists() and "step" in seam.words()


def _probe() -> None:
    if not any(map(_takes_a_step, _SEAMS)):
        for kind in (seams.FUSED, seams.UNFUSED):
            Target(f"{kind}.__init__").expect(lacks=["step"])
        raise NotNeeded("the fp16 optimizer wrappers take no step to create their state")


def _leave_state_to_first_step(original: Original, wrapper: Fp16Optimizer) -> None:
    # The 1-bit optimizers treat their first call as set-up, and would spend a real step on it.
    if hasattr(wrapper.optimizer, "initialize"):
        original(wrapper)
    elif any(group.get(name) for group in wrapper.optimizer.param_groups for name in _FELT_BY):
        PATCH.changed_results()


PATCH = Patch(
    id="engine-fp16-first-step",
    fault="half precision without ZeRO starts with an extra step, which decays the weights and advances Adam's count",
    silent=True,
    changes_numbers="with half precision and no ZeRO, weight decay and Adam's bias correction start at the first step",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,)},),
    only_if="the optimizer has weight decay or counts its steps, as Adam does; with bf16, from 0.17.6",
    probe=_probe,
    handlers=tuple(
        Handler(seam, _leave_state_to_first_step, needed=functools.partial(_takes_a_step, seam)) for seam in _SEAMS
    ),
)
