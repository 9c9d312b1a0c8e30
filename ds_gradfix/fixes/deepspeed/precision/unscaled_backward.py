"""Refuse a direct `loss.backward()` that lacks the static loss scale, as DeepSpeed does for a dynamic one."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Handler, Original, Patch
from ....views.engine import Engine
from ..engine import seams as engine_seams


def _require_scale(original: Original, engine: Engine) -> Any:
    if engine._running_engine_backward or engine._manual_backward_expected or engine.pipeline_parallelism:
        return original(engine)
    if engine.fp16_enabled() and engine.loss_scale() not in (0, 1):  # 0 asks for a dynamic scale
        PATCH.acted()
        raise GradfixError(
            f"the step will divide gradients by the fp16 loss_scale of {engine.loss_scale():g}, but this backward pass "
            "did not apply it: call engine.backward(loss) or engine.scale(loss).backward()"
        )
    return original(engine)


PATCH = Patch(
    id="engine-unscaled-backward",
    fault="with a static fp16 loss scale, a plain loss.backward() gives gradients that are too small by that scale",
    affected=">=0.18.3",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (1, 2, 3), "dynamic_loss_scale": (False,)},),
    only_if="the script calls loss.backward() without engine.scale",
    probe=lambda: engine_seams.POST_HOOK.expect(uses=["needs_scaler", "_manual_backward_expected"]),
    handlers=(Handler(engine_seams.POST_HOOK, _require_scale),),
)
