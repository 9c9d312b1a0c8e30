"""Stop the half-precision wrappers from taking an optimizer step while they are being built."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def _leave_state_to_first_step(original: Callable[..., Any], wrapper: Any) -> None:
    # The 1-bit optimizers treat their first call as set-up, and would spend a real step on it.
    if hasattr(wrapper.optimizer, "initialize"):
        original(wrapper)


def install(edits: Edits) -> None:
    from ...registry.shape import words
    from ._fp16_wrappers import WRAPPERS

    faulty = [kind for kind in WRAPPERS if "step" in words(getattr(kind, "initialize_optimizer_states", None))]
    if not faulty:
        raise NotNeeded("the fp16 optimizer wrappers take no step to create their state")
    for kind in faulty:
        edits.wrap(kind, "initialize_optimizer_states", _leave_state_to_first_step)


PATCH = Patch(
    id="engine-fp16-first-step",
    fault="half precision without ZeRO starts with an extra step, which decays the weights and advances Adam's count",
    affected="",
    install=install,
    silent=True,
    changes_numbers="with half precision and no ZeRO, weight decay and Adam's bias correction start at the first step",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,)},),
    only_if="the optimizer has weight decay or counts its steps, as Adam does; with bf16, from 0.17.6",
)
