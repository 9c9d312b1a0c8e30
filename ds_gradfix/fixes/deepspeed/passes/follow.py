"""Decide when a backward pass begins and ends, and whose it is. The functions stand in the order of a step."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Sequence

import torch

from ....registry import Original
from ....views.engine import Engine
from ....views.graph import as_list, is_in_a_pass, retains_graph
from ....views.wrappers import has_zero12, wrapper_of
from ..engine.lifetime import confirm_before_update, note_first_step
from . import clears, direct, events, shared_drops
from .events import Next
from .prologue import prologues_first
from .record import Left, Origin, Pass, Progress, Step, live_engines, passes_of
from .weight import Weight, has_graph


def build(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    passes_of(engine)


def backward(original: Original, engine: Engine, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`engine.backward`. DeepSpeed's own goes on to `run_autograd`, and then to `epilogue` and `reduce`."""
    passes = passes_of(engine)
    _settle(engine, passes.step, Next.PASS)
    direct.settle(engine, passes.step, Next.PASS)

    origin = Origin.PIPELINE if engine.pipeline_parallelism else Origin.OWN
    own = passes.running = Pass(origin, threading.get_ident())
    own.notice(engine)
    passes.last_backward = engine.micro_steps
    # The prologue runs ahead of the pass only while a patch asks to hear how often stock would have run it.
    reports = events.prologues_miscounted.of(engine) if has_graph(loss) and loss.numel() == 1 else ()
    try:
        for begin in events.pass_begins.of(engine):
            begin(engine)
        with prologues_first([engine], is_direct=False) if reports else contextlib.nullcontext():
            weight = Weight(own, loss, args, kwargs)
            for weigh in events.weigh.of(engine):
                weigh(engine, weight)
            result = weight.run(original, engine)
    finally:
        own.division = None  # it refers to engines, and the record may outlive the pass
        if passes.running is own:
            passes.running = None
    if own.skipped_prologues != 1:
        for report in reports:
            report(engine, own.skipped_prologues)
    return result


def _settle(engine: Engine, step: Step, following: Next) -> None:
    """The script goes on, and so has shown whether it clears what the earlier passes have left."""
    if step.has_failed_pass_in_grad or Left.UNFINISHED in step.left:
        for wind_up in events.unfinished_pass_found.of(engine):
            wind_up(engine, following)
    if step.clears is not None:
        clears.settle(engine, step, following)


def run_autograd(original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    """`torch.autograd.backward`, which every kind of pass goes through."""
    engines = live_engines()
    if not engines or is_in_a_pass():
        for engine in engines:
            for listen in events.nested_pass_begins.of(engine):
                listen(engine)
        return _compute(original, engines, (tensors, grad_tensors), args, kwargs)

    roots = as_list(tensors)
    tensors = tensors if isinstance(tensors, (torch.Tensor, tuple)) else roots  # an iterator can be read only once
    driver = _driver_among(engines)
    claims = direct.claims_on(engines, roots, kwargs) if driver is None else None
    begun = _begin(engines, driver, roots, () if claims is None else (*claims.own, *claims.bare))
    has_failed = True
    try:
        if claims is None:
            _compute(original, engines, (tensors, grad_tensors), args, kwargs)
        else:
            with direct.as_claimed(claims, begun, grad_tensors) as divided:
                _compute(original, engines, (tensors, divided), args, kwargs)
        has_failed = False
    except Exception as error:
        for engine in begun:
            for explain in events.pass_raised.of(engine):
                explain(engine, error)
        raise
    finally:
        for engine, running in begun.items():
            _end(engine, running, has_failed)


def _driver_among(engines: Sequence[Engine]) -> tuple[Engine, Pass] | None:
    """The engine whose `backward` this thread is in."""
    for engine in engines:
        if (running := passes_of(engine).running) is not None and running.thread == threading.get_ident():
            return engine, running
    return None


def _begin(
    engines: Sequence[Engine], driver: tuple[Engine, Pass] | None, roots: list[Any], claimed: Sequence[Engine]
) -> dict[Engine, Pass]:
    """Give each engine its record of the pass, except one that is busy with another thread's."""
    begun = dict([driver] if driver else [])
    for engine in engines:
        passes = passes_of(engine)
        if passes.running is None or engine in claimed:
            for listen in events.foreign_pass_begins.of(engine):
                listen(engine)
            begun[engine] = _foreign_pass(engine, engines, driver)
    for engine, running in begun.items():  # only now, since a listener may raise
        passes_of(engine).running, running.roots = running, roots
    return begun


def _foreign_pass(engine: Engine, engines: Sequence[Engine], driver: tuple[Engine, Pass] | None) -> Pass:
    if driver is None:
        foreign = Pass(Origin.PIPELINE if engine.pipeline_parallelism else Origin.DIRECT)
        foreign.scaled_by = [other for other in engines if vars(other).get("_manual_backward_expected")]
        # Before 0.18.3 nothing ends such a pass, or orders several engines' buckets. Each engine's step reduces it.
        is_one_of_several = has_zero12(engine) and sum(map(has_zero12, engines)) > 1
        foreign.stays_in_grad = is_one_of_several and not (
            engine.pipeline_parallelism or hasattr(type(engine), "scale")
        )
    else:
        foreign = Pass(Origin.ANOTHER_ENGINE)
        foreign.stays_in_grad, foreign.scaled_by, foreign.division = True, [driver[0]], driver[1].division
    return foreign


def _compute(original: Original, engines: Sequence[Engine], tensors: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
    """`tensors` are the arguments before `retain_graph`."""
    retaining = engines if retains_graph(args, kwargs) else ()
    afterwards = [listen(engine) for engine in retaining for listen in events.graph_retained.of(engine)]
    try:
        return original(*tensors, *args, **kwargs)
    finally:
        for restore in afterwards:
            restore()


def _end(engine: Engine, running: Pass, has_failed: bool) -> None:
    running.roots, running.scaled_by = None, ()
    if has_failed:  # no epilogue will, before the script gets at the gradients
        wrapper_of(engine.optimizer).wait_for_reductions()
    if has_failed or running.progress is Progress.RUNNING:
        running.progress = Progress.FAILED if has_failed else Progress.UNREDUCED
    if running.thread is None:  # else `backward` goes on with it
        passes = passes_of(engine)
        if passes.running is not running:  # another thread has given the engine a pass of its own
            return
        passes.running, running.division = None, None
    if has_failed or running.thread is None:
        for listen in events.unusual_pass_ended.of(engine):
            listen(engine, running)


def prologue(original: Original, engine: Engine) -> None:
    """DeepSpeed calls it from the first hook that a pass meets on the outputs of each forward call."""
    passes = passes_of(engine)
    _settle(engine, passes.step, Next.PASS)
    if (running := passes.running) is not None:
        running.notice(engine)
    for listen in events.output_reached.of(engine):
        listen(engine)
    if running is not None and running.has_prologue:
        running.skipped_prologues += 1
    elif not direct.lets_another_engine_through(engine, passes.step):
        for begin in events.pass_begins.of(engine):
            begin(engine)
        original(engine)


def epilogue(original: Original, engine: Engine) -> None:
    passes = passes_of(engine)
    if passes.running is not None:
        passes.running.progress = Progress.SUMMED
    for listen in events.before_epilogue.of(engine):
        listen(engine)
    original(engine)
    if not engine.enable_backward_allreduce:
        clears.watch_unreduced_pass(engine, passes)


def reduce(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    """`allreduce_gradients`: the end of each pass. Some scripts run the pass themselves, and then call this."""
    passes = passes_of(engine)
    current = passes.step
    current.stop_watching_sums()
    direct.settle(engine, current, Next.REDUCTION)
    current.take(Left.UNFINISHED)
    passes.reduces_by_hand |= current.take(Left.BARE) is not None
    passes.last_reduction, current.has_sums = engine.micro_steps, True
    original(engine, *args, **kwargs)
    clears.watch_pass(engine, passes)


def step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """`engine.step`, which ends each micro-batch and calls `update` after a step's last one."""
    note_first_step(engine)
    passes = passes_of(engine)
    _settle(engine, passes.step, Next.STEP)
    direct.settle(engine, passes.step, Next.STEP)
    if engine.micro_steps not in (passes.last_backward, passes.last_reduction):
        for listen in events.step_without_pass.of(engine):
            listen(engine)
    before = passes.step
    result = original(engine, *args, **kwargs)
    if passes.step is before:
        clears.watch_between_micro_batches(engine, passes)
    else:
        clears.watch_after_update(engine, passes)
    return result


def update(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """`_take_model_step`, which a pipeline calls without `step`."""
    confirm_before_update(engine)
    passes, skipped_before = passes_of(engine), engine.skipped_steps
    clears.end_micro_batch(passes)
    for listen in events.before_update.of(engine):
        listen(engine)
    ended, passes.step = passes.step, Step()
    ended.close()
    result = original(engine, *args, **kwargs)
    was_skipped = engine.skipped_steps != skipped_before
    for tell in events.after_update.of(engine):
        tell(engine, was_skipped)
    if ended.shared_drops and not was_skipped:
        shared_drops.confirm(engine, ended.shared_drops)
    return result


def query(original: Original, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`, which is no pass of any engine's, but may keep its graph too."""
    return _compute(original, live_engines(), args[:3], args[3:], kwargs)


def load(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """A pass that is followed by `load_checkpoint`, and then by another pass, belongs to weights that are gone."""
    path, client_state = original(engine, *args, **kwargs)
    step = passes_of(engine).step
    if path is not None and step.clears is not None:
        step.clears.cleared_all, step.is_between_micro_batches = True, False
    return path, client_state
