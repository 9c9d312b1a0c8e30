"""Let `wall_clock_breakdown` time a pipeline, whose backward timers DeepSpeed starts twice."""

from __future__ import annotations

from ....registry import Handler, Original, Patch
from ....views.pipeline import PipelineEngine
from ..engine import seams as engine_seams
from . import seams


def _probe() -> None:
    engine_seams.PROLOGUE.expect(uses=["_start_timers"])
    seams.START_TIMERS.expect(takes=["timer_names"])


def _times_backward_passes(engine: PipelineEngine) -> bool:
    return bool(engine.engine_timers.backward_timers)


def _only_those_that_are_stopped(original: Original, engine: PipelineEngine, timer_names: list[str]) -> None:
    stopped = [name for name in timer_names if not getattr(engine.timers(name), "started_", False)]
    if stopped != timer_names:
        PATCH.acted()
    original(engine, stopped)


PATCH = Patch(
    id="pipeline-timers",
    fault="a pipeline with wall_clock_breakdown crashes in its first backward pass",
    affected=">=0.18.3",
    configs=({"zero_stage": (0, 1)},),
    only_if="the model is a PipelineModule with two or more stages, and wall_clock_breakdown is on",
    probe=_probe,
    handlers=(Handler(seams.START_TIMERS, _only_those_that_are_stopped, concerns=_times_backward_passes),),
)
