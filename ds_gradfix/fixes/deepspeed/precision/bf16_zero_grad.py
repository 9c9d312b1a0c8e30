"""Clear the gradients after a bf16 step without ZeRO."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ....views.wrappers import as_fp16_optimizer
from ..engine import seams as engine_seams
from . import seams


def _probe() -> None:
    # The fix is too small to see in the names that the step uses, but it came with this parameter.
    if "low_precision_dtype" in seams.UNFUSED_INIT.words():
        raise NotNeeded("bf16 gradients are cleared without ZeRO too")
    engine_seams.TAKE_STEP.expect(uses=["bfloat16_enabled", "zero_grad"])


def _clear_after(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    result = original(engine, *args, **kwargs)
    if wrapper := as_fp16_optimizer(engine.optimizer):
        if any(parameter.grad is not None for group in wrapper.fp16_groups for parameter in group):
            PATCH.changed_results()
        wrapper.zero_grad()
    return result


PATCH = Patch(
    id="engine-bf16-zero-grad",
    fault="bf16 without ZeRO never clears gradients, so each step applies the sum of all so far",
    affected=">=0.17.6,<0.18.6",
    silent=True,
    changes_numbers="with bf16 and no ZeRO, a step applies only its own gradients",
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the optimizer is not FusedAdam",
    probe=_probe,
    handlers=(Handler(engine_seams.TAKE_STEP, _clear_after, concerns=lambda engine: engine.bfloat16_enabled()),),
)
