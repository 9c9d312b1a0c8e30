"""Run backward from the whole of a stage's only output, not from its first element."""

from __future__ import annotations

from typing import Any

from ...registry import Handler, NotNeeded, Original, Patch
from ...views.neuron import PipelineModel, is_last_stage, stage, stage_module
from . import seams


def _probe() -> None:
    seams.expect_a_pipeline()
    if {"_handle_stage_outputs", "stage_id_to_output_count"} & seams.FORWARD.words():
        raise NotNeeded("the forward step counts the stage's outputs itself")
    seams.FORWARD.expect(uses=["local_module", "current_mb_stage_output", "mb_to_outputs_for_grads"])
    seams.SEND_OUTPUTS.expect(uses=["stage_id_to_output_count"])


def _run_stage(original: Original, model: PipelineModel) -> Any:
    """The forward task treats the stage's result as a list of outputs, but the next task expects the bare result."""
    if is_last_stage(model) or model.stage_id_to_output_count[stage(model)] != 1:
        return original(model)
    PATCH.acted()
    with stage_module(model).register_forward_hook(lambda module, inputs, output: [output]):
        result = original(model)
    (output,), micro_batch = model.current_mb_stage_output
    model.current_mb_stage_output = (output, micro_batch)
    return result


PATCH = Patch(
    id="neuron-single-output",
    fault="a stage with one output waits for the gradient of its first element only, and crashes or hangs",
    affected="<0.7.0",
    only_if="the model is a pipeline, and a stage sends nothing but one tensor or one layer's tuple of tensors",
    probe=_probe,
    handlers=(Handler(seams.FORWARD, _run_stage),),
)
