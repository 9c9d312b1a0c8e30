"""Divide the loss by the accumulation steps also when its gradients are not reduced yet."""

from __future__ import annotations

from ....registry import Patch
from ....views.engine import Engine
from ....views.wrappers import runs_deepcompile
from ..passes import events
from ..passes.weight import Weight
from .undivided_loss import divide_first, expect_division_only_when_reducing


def _divide_always(engine: Engine, weight: Weight) -> None:
    """Pipelines have their own patch, and DeepCompile is a case apart in DeepSpeed's code."""
    if engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt:
        return
    if not engine.pipeline_parallelism and engine.gradient_accumulation_steps() > 1 and not runs_deepcompile(engine):
        divide_first(PATCH, engine, weight)


PATCH = Patch(
    id="engine-no-sync-scale",
    fault="micro-batches inside no_sync are not divided by the accumulation steps, and so outweigh the last one",
    affected=">=0.16.0,<0.18.3",
    silent=True,
    configs=({"accumulation": (True,), "zero_stage": (0, 1)},),
    only_if="the script calls engine.backward inside engine.no_sync(), or turns enable_backward_allreduce off",
    probe=expect_division_only_when_reducing,
    listeners=(events.weigh.calls(_divide_always),),
)
