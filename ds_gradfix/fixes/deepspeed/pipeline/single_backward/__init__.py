"""Run one backward pass for all of a stage's outputs, instead of one for each."""

from __future__ import annotations

from .....registry import Handler, NotNeeded, Patch, lazy_module
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    words = seams.BACKWARD.words()
    if "autograd" in words and "retain_graph" not in words:
        raise NotNeeded("the backward instruction gives all its outputs to one call of autograd in this build")
    seams.BACKWARD.expect(uses=["outputs", "grad_layer", "retain_graph"], takes=["buffer_id"])


PATCH = Patch(
    id="pipeline-single-backward",
    fault="a stage runs one backward pass for each output, which repeats work and crashes reentrant checkpointing",
    affected=">=0.18.5",
    changes_numbers="only in rounding, and only if a stage has several differentiable outputs",
    configs=({"zero_stage": (0, 1)},),
    only_if="a stage of a PipelineModule has several differentiable outputs",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD, _handlers.from_one_root),),
)
