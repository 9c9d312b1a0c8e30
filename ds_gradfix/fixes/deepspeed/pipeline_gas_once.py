"""Stop the earlier stages of a pipeline from dividing by the accumulation steps again."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape

HOOK = "_backward_prologue_per_tensor"


def _on_the_last_stage_only(original: Callable[..., Any], engine: Any, grad: Any) -> Any:
    return original(engine, grad) if engine.is_last_stage() else grad


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine

    if "is_last_stage" in shape.words(getattr(PipelineEngine, HOOK, None)):
        raise NotNeeded("only the last stage divides in this build")
    shape.expect(PipelineEngine, HOOK, takes=["grad"], uses=["gradient_accumulation_steps"])
    # A build that multiplies the received gradients back up would be too large without the division.
    shape.expect(PipelineEngine, "_exec_backward_pass", lacks=["gradient_accumulation_steps", "micro_batches"])
    edits.wrap(PipelineEngine, HOOK, _on_the_last_stage_only)


PATCH = Patch(
    id="pipeline-gas-once",
    fault="each earlier stage of a pipeline divides its gradients by the accumulation steps once more",
    affected=">=0.18.3,<0.19.3",
    fixed_in="0.19.3",
    install=install,
    silent=True,
    changes_numbers="a stage n places before the last now has gradients larger by gradient_accumulation_steps ** n",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/8152",),
    configs=({"zero_stage": (0, 1), "accumulation": (True,)},),
    only_if="the model is a PipelineModule with two or more stages",
)
