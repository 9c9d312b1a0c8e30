"""Notice that a script clears gradients which DeepSpeed has moved into its sums, and clear the sums too."""

from __future__ import annotations

from typing import AbstractSet, Mapping

from ....errors import GradfixError
from ....views.clear_watch import ClearWatch
from ....views.engine import Engine, is_enabled
from ....views.optimizers import follows_every_clear
from ....views.parameter import Param
from ....views.wrappers import wrapper_of
from ..zero.names import names_in
from . import events, shared_drops
from .events import Next
from .habits import Habit
from .record import Left, Origin, Pass, Passes, Step, passes_of


def watch_pass(engine: Engine, passes: Passes) -> None:
    """One that the engine has just ended."""
    is_own = passes.last_backward is None or (passes.running is not None and passes.running.origin is Origin.OWN)
    # A pass of somebody else's is none of the engine's micro-batches, so it is not between two of them.
    _watch(engine, passes, is_between=is_own and _is_between_micro_batches(engine))


def watch_unreduced_pass(engine: Engine, passes: Passes) -> None:
    """Under ZeRO-1, some ways of clearing miss even that."""
    if not wrapper_of(engine.optimizer).shards_gradients():
        watch_pass(engine, passes)


def watch_between_micro_batches(engine: Engine, passes: Passes) -> None:
    _watch(engine, passes, is_between=True)


def watch_after_update(engine: Engine, passes: Passes) -> None:
    """To learn which of the script's calls do nothing."""
    if passes.habits.updates_to_watch and engine.gradient_accumulation_steps() > 1:
        passes.habits.updates_to_watch -= 1
        _watch(engine, passes, is_between=True)
        passes.step.follows_an_update = passes.step.clears is not None


def end_micro_batch(passes: Passes) -> None:
    if passes.step.had_no_clear_between:
        passes.step.had_no_clear_between = False
        passes.habits.between.note_no_clear()


def watch_stray_pass(engine: Engine, step: Step) -> None:
    """One that has left plain gradients. A clear drops it, and the pass before it."""
    if step.follows_an_update:
        step.stop_watching_sums()
    step.clears, step.is_between_micro_batches = step.clears or ClearWatch(), False
    step.clears.follow(wrapper_of(engine.optimizer).inner())


def _is_between_micro_batches(engine: Engine) -> bool:
    """Whether no `step` call will mark this micro-batch's end."""
    by_hand = engine._is_gradient_accumulation_boundary
    return not (is_enabled(engine, "managed_gradient_accumulation", True) if by_hand is None else by_hand)


def _watch(engine: Engine, passes: Passes, is_between: bool) -> None:
    step = passes.step
    step.stop_watching_sums()
    if is_between:
        end_micro_batch(passes)
    is_wanted = events.sums_cleared.of(engine) or events.stock_loses_last_pass.of(engine) or step.keeps_more_than_stock
    if passes.has_known_sums and is_wanted:
        step.clears, step.is_between_micro_batches = ClearWatch(wrapper_of(engine.optimizer).inner()), is_between
        step.clears.notes_calls = is_between
        step.can_drop_pass = not is_between or follows_every_clear(engine.optimizer)


def settle(engine: Engine, step: Step, following: Next) -> None:
    """Drop what the script has cleared since the last pass."""
    watch, step.clears = step.clears, None
    if watch is None:
        return
    if step.follows_an_update:
        step.follows_an_update = False
        watch.close()
        passes_of(engine).habits.note_after_update(watch.first_clear)
    elif following is Next.PASS and not step.is_between_micro_batches:
        _drop_pass(engine, step, watch)
    else:
        _drop_micro_batches(engine, step, watch, following)


def _drop_pass(engine: Engine, step: Step, watch: ClearWatch) -> None:
    """Another pass of the same micro-batch follows."""
    wrapper = wrapper_of(engine.optimizer)
    cleared, doubtful = watch.clears_among(wrapper.parameters, finds_zeros=wrapper.sums_at_once())
    if not (cleared or doubtful):
        return
    step.had_no_clear_between = False
    stock_loses_pass = any(ask(engine) for ask in events.stock_loses_last_pass.of(engine))
    if not (events.sums_cleared.of(engine) or stock_loses_pass or step.keeps_more_than_stock):
        return
    if hidden := wrapper.in_sums(doubtful):
        for note in events.clear_in_doubt.of(engine):
            note(engine)
        raise doubtful_read(engine, {param: doubtful[param] for param in hidden})
    if cleared:
        _drop(engine, watch, cleared, stock_applies_sums=not stock_loses_pass and wrapper.holds_sums())


def _drop_micro_batches(engine: Engine, step: Step, watch: ClearWatch, following: Next) -> None:
    """Here a read of `.grad` is just a read, and a clear may be a habit."""
    wrapper, habits = wrapper_of(engine.optimizer), passes_of(engine).habits
    cleared = watch.clears_among(wrapper.parameters, finds_zeros=wrapper.sums_at_once()).certain
    is_final = following is Next.STEP and engine.is_gradient_accumulation_boundary()
    habit = habits.between if following is Next.PASS else habits.before(is_final)
    step.had_no_clear_between = not cleared and (following is Next.PASS or step.had_no_clear_between)
    if cleared and follows_every_clear(engine.optimizer) and not watch.cleared_all:
        _drop(engine, watch, cleared, stock_applies_sums=False, is_final=is_final)
    elif cleared and events.sums_cleared.of(engine) and not habits.is_idle(watch.first_clear):
        _drop_unless_habitual(engine, watch, cleared, habit, is_final)
    elif following is Next.STEP and not cleared:
        habit.note_no_clear()


def _drop_unless_habitual(
    engine: Engine, watch: ClearWatch, cleared: AbstractSet[Param], habit: Habit, is_final: bool
) -> None:
    wrapper = wrapper_of(engine.optimizer)
    misses_sums = bool(wrapper.in_sums(cleared)) or (is_final and wrapper.shards_gradients())
    if not (misses_sums or _missed_in_grad(watch, cleared)) or not habit.means_a_clear(engine.global_steps):
        return
    if misses_sums and engine.seq_dp_world_size > 1 and (is_final or wrapper.shards_gradients()):
        drops = passes_of(engine).step.shared_drops
        drops.append(f"{engine.global_steps}/{engine.micro_steps}/{len(drops)}")
        shared_drops.announce(engine, drops[-1])
    _drop(engine, watch, cleared, misses_sums, is_final)


def _missed_in_grad(watch: ClearWatch, cleared: AbstractSet[Param]) -> list[Param]:
    """The inner optimizer's zero_grad misses even the gradients that are still in `.grad`."""
    return [param for param in cleared if param.grad is not None] if watch.cleared_all else []


def _drop(
    engine: Engine, watch: ClearWatch, cleared: AbstractSet[Param], stock_applies_sums: bool, is_final: bool = False
) -> None:
    missed = _missed_in_grad(watch, cleared)
    for listen in events.sums_cleared.of(engine):
        listen(engine, stock_applies_sums or bool(missed))
    discard(engine, cleared, is_final)
    for param in missed:
        param.grad = None


def before_bare_pass(engine: Engine, step: Step, bare: Pass) -> None:
    """Its gradients will join those in `.grad`, after which no clear before it could be told from one after it."""
    params, last = wrapper_of(engine.optimizer).parameters(), step.left.get(Left.BARE)
    if step.has_sums:  # dropping these may involve the other ranks, which need not run this pass
        bare.follows_a_clear = step.clears is not None and step.clears.has_seen_a_clear_of(params)
    elif last is not None and (last.clears.cleared_all or last.clears.cleared):
        cleared = last.clears.clears_among(lambda: params).certain
        if cleared:
            drop_with_gradients(engine, step, cleared)


def drop_with_gradients(engine: Engine, step: Step, params: AbstractSet[Param]) -> None:
    step.had_no_clear_between = False
    step.stop_watching_sums()  # or the same clear would count twice here, and once on a peer whose pass has ended
    for param in params:
        param.grad = None  # one that was zeroed in place may still be a view of a bucket
    discard(engine, params)


def discard(engine: Engine, params: AbstractSet[Param], is_final: bool = False) -> None:
    for listen in events.discarding.of(engine):
        listen(engine, params)
    wrapper_of(engine.optimizer).discard(params, is_final)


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
