"""Remember a backward pass that lacks the static loss scale, and refuse the step that would apply it.

The error waits for the step, since the script may clear such a pass, or never step this engine.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.clear_watch import ClearWatch
from .....views.engine import Engine
from . import PATCH, static_scale

_WATCH = Field(PATCH.id, lambda engine: ClearWatch(engine.optimizer.optimizer), ClearWatch.close)
_KEPT = Field(PATCH.id, lambda engine: False)  # whether the sums hold an unscaled pass
_last_to_scale: tuple[Callable[[], Engine | None], int] = (lambda: None, 0)  # an engine, and its micro-step then


def note_scaling(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    global _last_to_scale
    _last_to_scale = weakref.ref(engine), engine.micro_steps
    return original(engine, *args, **kwargs)


def before_pass(original: Original, engine: Engine) -> Any:
    _settle(engine)
    return original(engine)


def after_pass(original: Original, engine: Engine) -> Any:
    scaled = engine._running_engine_backward or engine._manual_backward_expected
    result = original(engine)
    if not scaled and not _was_scaled_by_another(engine):
        _settle(engine)
        _WATCH.of(engine)
    return result


def before_step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    _settle(engine)
    if _KEPT.get(engine):
        _KEPT.drop(engine)
        PATCH.acted()
        raise GradfixError(
            f"the step will divide gradients by the fp16 loss_scale of {engine.loss_scale():g}, but a backward "
            "pass did not apply it: call engine.backward(loss) or engine.scale(loss).backward()"
        )
    return original(engine, *args, **kwargs)


def _was_scaled_by_another(engine: Engine) -> bool:
    reference, micro_step = _last_to_scale
    other = reference()
    if other is None or other is engine or other.micro_steps != micro_step:
        return False
    return static_scale(other) == static_scale(engine)


def _settle(engine: Engine) -> None:
    if watch := _WATCH.get(engine):
        _KEPT.set(engine, not watch.clears_among(engine.module.parameters()).certain)
        _WATCH.drop(engine)
