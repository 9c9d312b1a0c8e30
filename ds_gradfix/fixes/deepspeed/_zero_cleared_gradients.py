"""Between a backward pass and its `step`, watch for a script that clears the gradients, and clear the sums too.

The sums go when the next pass starts, because on stock a `step` straight after `zero_grad` still updates.
"""

from __future__ import annotations

from typing import Any, Callable

from ...log import say
from ...views.clear_watch import ClearWatch
from ._zero import listed, sums_of
from ._zero_discard import discard, keeps_known_sums, parameters_of


def _settle(engine: Any) -> None:
    optimizer = engine.optimizer
    sums = sums_of(optimizer)
    watch, sums.watch = sums.watch, None
    if watch is None:
        return
    cleared, possibly = watch.clears_among(parameters_of(optimizer))
    if possibly:
        dropped = sums.stock_drops_them(optimizer)
        cleared |= possibly if dropped else set()
        if not sums.has_warned:
            sums.has_warned = True
            names = listed([name for name, param in engine.module.named_parameters() if param in possibly])
            say(
                f"the script read .grad of {names} between two backward passes, but ZeRO had moved those gradients. "
                f"The first pass is {'dropped' if dropped else 'kept'}, as without ds_gradfix. To drop a pass, call "
                "engine.zero_grad(); to keep it, read gradients with deepspeed.utils.safe_get_full_grad."
            )
    if cleared:
        discard(optimizer, cleared)


def _stop_watching(engine: Any) -> None:
    sums = sums_of(engine.optimizer)
    if sums.watch is not None:
        sums.watch.close()
    sums.watch, sums.awaits_step = None, False


def _watch(engine: Any) -> None:
    _stop_watching(engine)
    sums = sums_of(engine.optimizer)
    sums.watch, sums.awaits_step = ClearWatch(engine.optimizer.optimizer), True


def _is_between_micro_batches(engine: Any) -> bool:
    """Whether no `step` call will mark this micro-batch's end. Scripts rely on `zero_grad` doing nothing there."""
    by_hand = engine._is_gradient_accumulation_boundary
    return not (getattr(engine, "managed_gradient_accumulation", lambda: True)() if by_hand is None else by_hand)


def _follows_every_clear(engine: Any) -> bool:
    """Set on an optimizer that stands in for one which leaves the gradients in `.grad`."""
    return getattr(engine.optimizer, "_gradfix_follows_every_clear", False)


def before_pass(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if keeps_known_sums(engine):
        _settle(engine)
    return original(engine, *args, **kwargs)


def after_pass(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if not keeps_known_sums(engine):
        return original(engine, *args, **kwargs)
    _stop_watching(engine)
    result = original(engine, *args, **kwargs)
    if _follows_every_clear(engine) or not _is_between_micro_batches(engine):
        _watch(engine)
    return result


def around_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if not keeps_known_sums(engine):
        return original(engine, *args, **kwargs)
    goes_on = _follows_every_clear(engine) and not engine.is_gradient_accumulation_boundary()
    (_settle if _follows_every_clear(engine) else _stop_watching)(engine)
    result = original(engine, *args, **kwargs)
    (_watch if goes_on else _stop_watching)(engine)
    return result


def after_load(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """A pass that waits for its step belongs to the weights that a checkpoint replaces."""
    path, client_state = original(engine, *args, **kwargs)
    if path is not None and keeps_known_sums(engine) and sums_of(engine.optimizer).awaits_step:
        _stop_watching(engine)
        discard(engine.optimizer, set(parameters_of(engine.optimizer)))
    return path, client_state


def before_destroy(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if "optimizer" in vars(engine) and keeps_known_sums(engine):  # `__del__` calls it on half-built engines
        _stop_watching(engine)
    return original(engine, *args, **kwargs)
