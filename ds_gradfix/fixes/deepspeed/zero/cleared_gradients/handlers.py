"""Between a backward pass and its `step`, watch for a script that clears the gradients, and clear the sums too.

The sums go when the next pass starts, because on stock a `step` straight after `zero_grad` still updates.
"""

from __future__ import annotations

from typing import Any

from .....registry import Field, Original
from .....views.clear_watch import ClearWatch
from .....views.engine import Engine, is_enabled
from .._discard import discard, holds_sums, in_sums, keeps_known_sums, parameters_of, shards_gradients
from ..doubtful_reads import doubtful_read
from ..sums import FOLLOWS_EVERY_CLEAR, SUMS, Sums
from . import PATCH


class _BackwardCalls:
    def __init__(self, optimizer: Any) -> None:
        self.has_been_called = self.is_running = False


_CALLS = Field(PATCH.id, _BackwardCalls)
_WATCHED = Field(PATCH.id, SUMS.of, close=Sums.stop_watching)  # so that the watch ends with this patch


def _settle(engine: Engine, before_a_pass: bool = True) -> None:
    optimizer = engine.optimizer
    sums = _WATCHED.of(optimizer)
    watch, sums.watch = sums.watch, None
    if watch is None:
        return
    cleared, doubtful = watch.clears_among(
        parameters_of(optimizer), vars(optimizer).get("immediate_grad_update", False)
    )
    # Between micro-batches, where the watch leaves the inner optimizer out, a read alone is taken for no more.
    is_in_one_micro_batch = before_a_pass and watch.inner_optimizer is not None
    matters = doubtful and (cleared or is_in_one_micro_batch)
    if matters and (hidden := in_sums(optimizer, doubtful)):
        PATCH.acted()
        raise doubtful_read(engine.module, {param: doubtful[param] for param in hidden})
    # The inner optimizer's zero_grad misses even the gradients that are still in `.grad`.
    missed = [param for param in cleared if param.grad is not None] if watch.cleared_all else []
    if cleared:
        _report(engine, in_grad=bool(missed))
        discard(optimizer, cleared)
    for param in missed:
        param.grad = None


def _report(engine: Engine, in_grad: bool) -> None:
    optimizer = engine.optimizer
    stock_loses_them = _follows_every_clear(engine) or _WATCHED.of(optimizer).stock_drops_them(optimizer)
    if in_grad or (not stock_loses_them and holds_sums(optimizer)):
        PATCH.changed_results("a backward pass that the script had cleared was still applied", on_every_rank=False)


def _stop_watching(engine: Engine) -> None:
    _WATCHED.of(engine.optimizer).stop_watching()


def _watch(engine: Engine, follows_inner: bool) -> None:
    sums = _WATCHED.of(engine.optimizer)
    sums.stop_watching()
    sums.watch, sums.awaits_step = ClearWatch(engine.optimizer.optimizer if follows_inner else None), True


def _is_between_micro_batches(engine: Engine) -> bool:
    """Whether no `step` call will mark this micro-batch's end. Scripts rely on `zero_grad` doing nothing there."""
    by_hand = engine._is_gradient_accumulation_boundary
    return not (is_enabled(engine, "managed_gradient_accumulation", True) if by_hand is None else by_hand)


def _follows_every_clear(engine: Engine) -> bool:
    return getattr(engine.optimizer, FOLLOWS_EVERY_CLEAR, False)


def _watch_if_a_clear_counts(engine: Engine) -> None:
    calls = _CALLS.of(engine.optimizer)
    is_a_strangers = calls.has_been_called and not calls.is_running  # and so no micro-batch of this engine's
    awaits_step = is_a_strangers or not _is_between_micro_batches(engine)
    if awaits_step or _follows_every_clear(engine):
        _watch(engine, follows_inner=awaits_step)


def around_backward(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if not keeps_known_sums(engine):
        return original(engine, *args, **kwargs)
    _settle(engine)
    calls = _CALLS.of(engine.optimizer)
    calls.has_been_called = calls.is_running = True
    try:
        return original(engine, *args, **kwargs)
    finally:
        calls.is_running = False


def before_pass(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if keeps_known_sums(engine):
        _settle(engine)
    return original(engine, *args, **kwargs)


def after_pass(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if not keeps_known_sums(engine):
        return original(engine, *args, **kwargs)
    _stop_watching(engine)
    result = original(engine, *args, **kwargs)
    _watch_if_a_clear_counts(engine)
    return result


def after_unreduced_pass(original: Original, engine: Engine) -> Any:
    """Under ZeRO-1, some ways of clearing miss even a pass that is not reduced."""
    result = original(engine)
    if not engine.enable_backward_allreduce and keeps_known_sums(engine) and not shards_gradients(engine.optimizer):
        _watch_if_a_clear_counts(engine)
    return result


def around_step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if not keeps_known_sums(engine):
        return original(engine, *args, **kwargs)
    goes_on = _follows_every_clear(engine) and not engine.is_gradient_accumulation_boundary()
    if _follows_every_clear(engine):
        _settle(engine, before_a_pass=False)
    _stop_watching(engine)
    result = original(engine, *args, **kwargs)
    _stop_watching(engine)
    if goes_on:
        _watch(engine, follows_inner=False)
    return result


def after_load(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """A pass that is followed by a load, and then by another pass, belongs to weights that are gone."""
    path, client_state = original(engine, *args, **kwargs)
    if path is not None and keeps_known_sums(engine) and (watch := _WATCHED.of(engine.optimizer).watch):
        watch.cleared_all = True
    return path, client_state
