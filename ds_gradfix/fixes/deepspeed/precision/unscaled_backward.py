"""Refuse a direct `loss.backward()` that lacks the static loss scale, as DeepSpeed does for a dynamic one.

The error waits for the step, since the script may clear such a pass, or never step this engine.
"""

from __future__ import annotations

from ....errors import GradfixError
from ....registry import Handler, Original, Patch
from ....views.engine import Engine
from ....views.wrappers import wrapper_of
from ..engine import seams
from ..passes import events
from ..passes.record import Left, Origin, Pass, passes_of


def _static_scale(engine: Engine) -> float:
    return (engine.loss_scale() or 1) if engine.fp16_enabled() else 1  # 0 asks for a dynamic scale


def _has_static_scale(engine: Engine) -> bool:
    return _static_scale(engine) != 1 and not engine.pipeline_parallelism


def _note_unscaled(original: Original, engine: Engine) -> None:
    passes = passes_of(engine)
    ended = passes.running or Pass(Origin.DIRECT)  # a step may claim a pass that has ended
    is_scaled = engine._running_engine_backward or engine._manual_backward_expected
    original(engine)
    others_scales = [_static_scale(other) for other in ended.scaled_by if other is not engine]
    if not is_scaled and _static_scale(engine) not in others_scales:
        _settle(engine)
        passes.step.leave(Left.UNSCALED, ended, wrapper_of(engine.optimizer).inner())


def _settle(engine: Engine) -> None:
    step = passes_of(engine).step
    if unscaled := step.take(Left.UNSCALED):
        step.has_unscaled_sums = not unscaled.clears.clears_among(engine.module.parameters).certain


def _refuse_if_kept(engine: Engine) -> None:
    _settle(engine)
    step = passes_of(engine).step
    if step.has_unscaled_sums:
        step.has_unscaled_sums = False
        PATCH.acted()
        raise GradfixError(
            f"the step will divide gradients by the fp16 loss_scale of {engine.loss_scale():g}, but a backward "
            "pass did not apply it: call engine.backward(loss) or engine.scale(loss).backward()"
        )


PATCH = Patch(
    id="engine-unscaled-backward",
    fault="with a static fp16 loss scale, a plain loss.backward() gives gradients that are too small by that scale",
    affected=">=0.18.3",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (1, 2, 3), "dynamic_loss_scale": (False,)},),
    only_if="the script calls loss.backward() without engine.scale",
    probe=lambda: seams.POST_HOOK.expect(uses=["needs_scaler", "_manual_backward_expected"]),
    handlers=(Handler(seams.POST_HOOK, _note_unscaled, concerns=_has_static_scale),),
    listeners=(
        events.pass_begins.calls(_settle, concerns=_has_static_scale),
        events.before_update.calls(_refuse_if_kept, concerns=_has_static_scale),
    ),
)
