"""Notice that a script clears gradients which DeepSpeed has moved into its sums, and clear the sums too.

The sums go when the next pass begins, because on stock a `step` straight after `zero_grad` still updates.
"""

from __future__ import annotations

from typing import AbstractSet, Mapping

from ....errors import GradfixError
from ....views.clear_watch import ClearWatch
from ....views.engine import Engine, is_enabled
from ....views.optimizers import follows_every_clear
from ....views.parameter import Param
from ....views.wrappers import wrapper_of
from ..zero.names import names_in
from . import events
from .events import Next
from .record import Left, Origin, Pass, Passes, Step


def watch_pass(engine: Engine, passes: Passes) -> None:
    """One that the engine has just ended."""
    is_own = passes.last_backward is None or (passes.running is not None and passes.running.origin is Origin.OWN)
    # A pass of somebody else's is none of the engine's micro-batches, so it is not between two of them.
    awaits_step = not (is_own and _is_between_micro_batches(engine))
    if awaits_step or follows_every_clear(engine.optimizer):
        _watch(engine, passes, follows_inner=awaits_step)


def watch_unreduced_pass(engine: Engine, passes: Passes) -> None:
    """Under ZeRO-1, some ways of clearing miss even that."""
    if not wrapper_of(engine.optimizer).shards_gradients():
        watch_pass(engine, passes)


def watch_between_micro_batches(engine: Engine, passes: Passes) -> None:
    passes.step.stop_watching_sums()
    if follows_every_clear(engine.optimizer):
        _watch(engine, passes, follows_inner=False)


def watch_stray_pass(engine: Engine, step: Step) -> None:
    """One that has left plain gradients. A clear drops it, and the pass before it."""
    step.clears = step.clears or ClearWatch()
    step.clears.follow(wrapper_of(engine.optimizer).inner())


def _is_between_micro_batches(engine: Engine) -> bool:
    """Whether no `step` call will mark this micro-batch's end. Scripts rely on `zero_grad` doing nothing there."""
    by_hand = engine._is_gradient_accumulation_boundary
    return not (is_enabled(engine, "managed_gradient_accumulation", True) if by_hand is None else by_hand)


def _watch(engine: Engine, passes: Passes, follows_inner: bool) -> None:
    step = passes.step
    is_wanted = events.sums_cleared.of(engine) or events.stock_loses_last_pass.of(engine) or step.keeps_more_than_stock
    if passes.has_known_sums and is_wanted:
        step.stop_watching_sums()
        step.clears = ClearWatch(wrapper_of(engine.optimizer).inner() if follows_inner else None)
        step.can_drop_pass = True


def settle(engine: Engine, step: Step, following: Next) -> None:
    """Drop what the script has cleared since the last pass."""
    watch, step.clears = step.clears, None
    if watch is not None and (following is Next.PASS or follows_every_clear(engine.optimizer)):
        _drop_cleared(engine, step, watch, following)
    elif watch is not None:
        watch.close()


def _drop_cleared(engine: Engine, step: Step, watch: ClearWatch, following: Next) -> None:
    wrapper = wrapper_of(engine.optimizer)
    cleared, doubtful = watch.clears_among(wrapper.parameters(), finds_zeros=wrapper.sums_at_once())
    # Between micro-batches, where the watch leaves the inner optimizer out, a read alone is just a read.
    if not (cleared or (doubtful and following is Next.PASS and watch.inner_optimizer is not None)):
        return
    stock_loses_pass = any(ask(engine) for ask in events.stock_loses_last_pass.of(engine))
    listeners = events.sums_cleared.of(engine)
    if not (listeners or stock_loses_pass or step.keeps_more_than_stock):
        return
    if hidden := wrapper.in_sums(doubtful):
        for note in events.clear_in_doubt.of(engine):
            note(engine)
        raise doubtful_read(engine, {param: doubtful[param] for param in hidden})
    # The inner optimizer's zero_grad misses even the gradients that are still in `.grad`.
    missed = [param for param in cleared if param.grad is not None] if watch.cleared_all else []
    if cleared:
        for listen in listeners:
            listen(engine, bool(missed) or (not stock_loses_pass and wrapper.holds_sums()))
        discard(engine, cleared)
    for param in missed:
        param.grad = None


def before_bare_pass(engine: Engine, step: Step, bare: Pass) -> None:
    """Its gradients will join those in `.grad`, after which no clear before it could be told from one after it."""
    params, last = wrapper_of(engine.optimizer).parameters(), step.left.get(Left.BARE)
    if step.has_sums:  # dropping these may involve the other ranks, which need not run this pass
        bare.follows_a_clear = step.clears is not None and step.clears.has_seen_a_clear_of(params)
    elif last is not None and (last.clears.cleared_all or last.clears.cleared):
        cleared = last.clears.clears_among(params).certain
        if cleared:
            drop_with_gradients(engine, step, cleared)


def drop_with_gradients(engine: Engine, step: Step, params: AbstractSet[Param]) -> None:
    step.stop_watching_sums()  # or the same clear would count twice here, and once on a peer whose pass has ended
    for param in params:
        param.grad = None  # one that was zeroed in place may still be a view of a bucket
    discard(engine, params)


def discard(engine: Engine, params: AbstractSet[Param]) -> None:
    for listen in events.discarding.of(engine):
        listen(engine)
    wrapper_of(engine.optimizer).discard(params)


def doubtful_read(engine: Engine, places: Mapping[Param, str]) -> GradfixError:
    """`places` has the file and line at which the script read each parameter's `.grad`."""
    place = next(iter(places.values()))
    names = names_in(engine.module, (param for param, own in places.items() if own == place))
    return GradfixError(
        f"{place} read .grad of {names} after a backward pass, when DeepSpeed had already moved those gradients away. "
        "Nothing shows whether the script meant to drop that pass before the next. To drop it, call "
        "engine.zero_grad(). To keep it, leave .grad alone there, and read gradients with "
        "deepspeed.utils.safe_get_full_grad."
    )
