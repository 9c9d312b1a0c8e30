"""Remember a backward pass that lacks the static loss scale, and refuse the step that would apply it."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ...errors import GradfixError
from ._clear_watch import ClearWatch

_WATCH, _KEPT = "_gradfix_unscaled_watch", "_gradfix_unscaled_kept"


def _static_scale(engine: Any) -> float:
    return (engine.loss_scale() or 1) if engine.fp16_enabled() else 1  # 0 asks for a dynamic scale


class UnscaledPasses:
    """The error waits for the step, since the script may clear such a pass, or never step this engine."""

    def __init__(self) -> None:
        self._last_to_scale: tuple[Callable[[], Any], int] = (lambda: None, 0)  # an engine, and its micro-step then

    def note_scaling(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        self._last_to_scale = weakref.ref(engine), engine.micro_steps
        return original(engine, *args, **kwargs)

    def before_pass(self, original: Callable[..., Any], engine: Any) -> Any:
        _settle(engine)
        return original(engine)

    def after_pass(self, original: Callable[..., Any], engine: Any) -> Any:
        scaled = engine._running_engine_backward or engine._manual_backward_expected or engine.pipeline_parallelism
        result = original(engine)
        if not scaled and _static_scale(engine) != 1 and not self._was_scaled_by_another(engine):
            _settle(engine)
            vars(engine)[_WATCH] = ClearWatch(engine.optimizer.optimizer)
        return result

    def before_step(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        _settle(engine)
        if vars(engine).pop(_KEPT, False):
            raise GradfixError(
                f"the step will divide gradients by the fp16 loss_scale of {engine.loss_scale():g}, but a backward "
                "pass did not apply it: call engine.backward(loss) or engine.scale(loss).backward()"
            )
        return original(engine, *args, **kwargs)

    def _was_scaled_by_another(self, engine: Any) -> bool:
        reference, micro_step = self._last_to_scale
        other = reference()
        is_current = other is not None and other is not engine and other.micro_steps == micro_step
        return is_current and _static_scale(other) == _static_scale(engine)


def _settle(engine: Any) -> None:
    if watch := engine.__dict__.pop(_WATCH, None):
        was_cleared = any(watch.clears_among(engine.module.parameters()))
        vars(engine)[_KEPT] = not was_cleared
