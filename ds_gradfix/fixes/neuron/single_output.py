"""Run backward from the whole of a stage's only output, not from its first element."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch
from ._pipeline import is_last_stage, pipeline_module, stage, stage_module


def _run_stage(original: Callable[..., Any], model: Any) -> Any:
    """The task takes the stage's result for a list of outputs, and the task after it expects the bare result."""
    if is_last_stage(model) or model.stage_id_to_output_count[stage(model)] != 1:
        return original(model)
    with stage_module(model).register_forward_hook(lambda module, inputs, output: [output]):
        result = original(model)
    (output,), micro_batch = model.current_mb_stage_output
    model.current_mb_stage_output = (output, micro_batch)
    return result


def install(edits: Edits) -> None:
    from ...registry.shape import expect, words

    model_class = pipeline_module("model").NxDPPModel
    if {"_handle_stage_outputs", "stage_id_to_output_count"} & words(expect(model_class, "_fwd_step_task")):
        raise NotNeeded("the forward step counts the stage's outputs itself")
    expect(model_class, "_fwd_step_task", uses=["local_module", "current_mb_stage_output", "mb_to_outputs_for_grads"])
    expect(model_class, "_fwd_postprocess_task", uses=["stage_id_to_output_count"])
    edits.wrap(model_class, "_fwd_step_task", _run_stage)


PATCH = Patch(
    id="neuron-single-output",
    fault="a stage with one output waits for the gradient of its first element only, and crashes or hangs",
    affected="<0.7.0",
    fixed_in="0.7.0",
    install=install,
    only_if="the model is a pipeline, and a stage sends nothing but one tensor or one layer's tuple of tensors",
)
