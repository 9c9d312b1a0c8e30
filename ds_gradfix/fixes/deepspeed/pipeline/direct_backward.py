"""Tell the engine that a stage's backward pass is its own, not a user's direct call."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.pipeline import PipelineEngine
from ..engine import seams as engine_seams
from . import seams


def _probe() -> None:
    if "_running_engine_backward" in seams.BACKWARD.words():
        raise NotNeeded("the backward instruction sets the flag itself in this build")
    engine_seams.PROLOGUE.expect(uses=["_running_engine_backward"])


def _as_the_engine(original: Original, engine: PipelineEngine, *args: Any, **kwargs: Any) -> Any:
    if not engine._support_torch_style_backward and not engine.is_last_stage():
        PATCH.acted()
    before, engine._running_engine_backward = engine._running_engine_backward, True
    try:
        return original(engine, *args, **kwargs)
    finally:
        engine._running_engine_backward = before


PATCH = Patch(
    id="pipeline-direct-backward",
    fault='a pipeline without ZeRO raises "Direct calls to tensor.backward() are not supported"',
    affected=">=0.18.3,<0.18.5",
    # On its own, this patch would turn the crash into wrongly scaled gradients.
    requires=("pipeline-gas-once",),
    configs=({"zero_stage": (0,)}, {"zero_stage": (1,), "precision": ("fp16",)}),
    only_if="the model is a PipelineModule with two or more stages",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD, _as_the_engine),),
)
