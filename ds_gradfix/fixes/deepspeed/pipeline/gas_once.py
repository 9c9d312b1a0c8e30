"""Stop the earlier stages of a pipeline from dividing by the accumulation steps again."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.pipeline import PipelineEngine
from . import seams


def _probe() -> None:
    if "is_last_stage" in seams.DIVIDE_AT_OUTPUT.words():
        raise NotNeeded("only the last stage divides in this build")
    seams.DIVIDE_AT_OUTPUT.expect(takes=["grad"], uses=["gradient_accumulation_steps"])
    # A build that multiplies the received gradients back up would be too large without the division.
    seams.BACKWARD.expect(lacks=["gradient_accumulation_steps", "micro_batches"])


def _on_the_last_stage_only(original: Original, engine: PipelineEngine, grad: Any) -> Any:
    if engine.is_last_stage():
        return original(engine, grad)
    if (factor := engine.gradient_accumulation_steps() ** (engine.num_stages - 1)) > 1:
        PATCH.changed_results(f"the gradients of the first stage were {factor:,} times too small")
    return grad


PATCH = Patch(
    id="pipeline-gas-once",
    fault="each earlier stage of a pipeline divides its gradients by the accumulation steps once more",
    affected=">=0.18.3,<0.19.3",
    silent=True,
    configs=({"zero_stage": (0, 1), "accumulation": (True,)},),
    only_if="the model is a PipelineModule with two or more stages",
    probe=_probe,
    handlers=(Handler(seams.DIVIDE_AT_OUTPUT, _on_the_last_stage_only),),
)
