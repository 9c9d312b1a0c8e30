"""Average a pipeline's gradients over its micro-batches, on the releases that sum them."""

from __future__ import annotations

from ....registry import Patch, Target
from ....views.engine import Engine
from ..engine.undivided_loss import divide_first, expect_division_only_when_reducing
from ..passes import events
from ..passes.weight import Weight
from . import seams


def _probe() -> None:
    expect_division_only_when_reducing()
    for instruction in (seams.FORWARD, seams.BACKWARD, Target(f"{seams.PIPELINE}._exec_reduce_grads")):
        instruction.expect(lacks=["_scale_loss_by_gas", "gradient_accumulation_steps", "micro_batches"])


def _divide_once(engine: Engine, weight: Weight) -> None:
    if engine.pipeline_parallelism and engine.gradient_accumulation_steps() > 1:
        divide_first(PATCH, engine, weight)


PATCH = Patch(
    id="pipeline-gas-average",
    fault="a pipeline sums its gradients over micro-batches instead of averaging them",
    affected=">=0.16.0,<0.18.3",
    silent=True,
    configs=({"zero_stage": (0, 1), "accumulation": (True,)},),
    only_if="the model is a PipelineModule",
    probe=_probe,
    listeners=(events.weigh.calls(_divide_once),),
)
