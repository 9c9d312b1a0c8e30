"""Average a pipeline's gradients over its micro-batches, on the releases that sum them."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch, Target
from ....views.engine import Engine
from ..engine import seams as engine_seams
from ..engine.undivided_loss import divide_first, expect_division_only_when_reducing
from . import seams


def _probe() -> None:
    expect_division_only_when_reducing()
    for instruction in (seams.FORWARD, seams.BACKWARD, Target(f"{seams.PIPELINE}._exec_reduce_grads")):
        instruction.expect(lacks=["_scale_loss_by_gas", "gradient_accumulation_steps", "micro_batches"])


def _divide_once(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if engine.pipeline_parallelism and engine.gradient_accumulation_steps() > 1:
        return divide_first(PATCH, original, engine, *args, **kwargs)
    return original(engine, *args, **kwargs)


PATCH = Patch(
    id="pipeline-gas-average",
    fault="a pipeline sums its gradients over micro-batches instead of averaging them",
    affected=">=0.16.0,<0.18.3",
    fixed_in="0.18.3",
    silent=True,
    changes_numbers="pipeline gradients are now smaller by a factor of gradient_accumulation_steps",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7773",),
    configs=({"zero_stage": (0, 1), "accumulation": (True,)},),
    only_if="the model is a PipelineModule",
    probe=_probe,
    handlers=(Handler(engine_seams.BACKWARD, _divide_once),),
)
