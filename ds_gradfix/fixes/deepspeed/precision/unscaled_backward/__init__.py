"""Refuse a direct `loss.backward()` that lacks the static loss scale, as DeepSpeed does for a dynamic one."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .....views.engine import Engine
from ...engine import seams

_handlers = lazy_module(f"{__name__}.handlers")


def static_scale(engine: Engine) -> float:
    return (engine.loss_scale() or 1) if engine.fp16_enabled() else 1  # 0 asks for a dynamic scale


def _uses_fp16(engine: Engine) -> bool:
    return engine.fp16_enabled()


def _has_static_scale(engine: Engine) -> bool:
    return static_scale(engine) != 1 and not engine.pipeline_parallelism


PATCH = Patch(
    id="engine-unscaled-backward",
    fault="with a static fp16 loss scale, a plain loss.backward() gives gradients that are too small by that scale",
    affected=">=0.18.3",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (1, 2, 3), "dynamic_loss_scale": (False,)},),
    only_if="the script calls loss.backward() without engine.scale",
    probe=lambda: seams.POST_HOOK.expect(uses=["needs_scaler", "_manual_backward_expected"]),
    handlers=(
        Handler(seams.BACKWARD, _handlers.note_scaling, concerns=_uses_fp16),
        Handler(seams.SCALE, _handlers.note_scaling, concerns=_uses_fp16),
        Handler(seams.PROLOGUE, _handlers.before_pass, concerns=_has_static_scale),
        Handler(seams.POST_HOOK, _handlers.after_pass, concerns=_has_static_scale),
        Handler(seams.TAKE_STEP, _handlers.before_step, concerns=_has_static_scale),
    ),
)
