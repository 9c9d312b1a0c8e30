"""Let `wall_clock_breakdown` time a pipeline, whose backward timers DeepSpeed starts twice."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch, shape


def _only_those_that_are_stopped(original: Callable[..., None], engine: Any, timer_names: Any) -> None:
    original(engine, [name for name in timer_names if not getattr(engine.timers(name), "started_", False)])


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine

    shape.expect(PipelineEngine, "_backward_prologue", uses=["_start_timers"])
    shape.expect(PipelineEngine, "_start_timers", takes=["timer_names"])
    edits.wrap(PipelineEngine, "_start_timers", _only_those_that_are_stopped)


PATCH = Patch(
    id="pipeline-timers",
    fault="a pipeline with wall_clock_breakdown crashes in its first backward pass",
    affected=">=0.18.3",
    install=install,
    configs=({"zero_stage": (0, 1)},),
    only_if="the model is a PipelineModule with two or more stages, and wall_clock_breakdown is on",
)
