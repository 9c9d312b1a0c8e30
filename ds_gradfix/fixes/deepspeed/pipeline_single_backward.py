"""Run one backward pass for all of a stage's outputs, instead of one for each."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine

    from ...boundary.graph import common_root
    from ._pipeline_crossing import claim_gradients

    backward = shape.expect(PipelineEngine, "_exec_backward_pass", uses=["outputs", "grad_layer"], takes=["buffer_id"])
    if "retain_graph" not in shape.words(backward):
        raise NotNeeded("the backward instruction makes one pass in this build")

    def from_one_root(original: Callable[..., None], engine: Any, buffer_id: int) -> None:
        claim_gradients(engine, buffer_id)
        buffers, gradients = engine.pipe_buffers["outputs"], engine.grad_layer
        stock_layout = engine.is_pipe_partitioned or engine.is_grad_partitioned
        several = isinstance(buffers[buffer_id], tuple) and not engine.is_last_stage() and not stock_layout
        outputs = [output for output in buffers[buffer_id] if output.is_floating_point()] if several else []
        # A common root would hide an output without a graph, about which DeepSpeed's own pass complains.
        if len(outputs) < 2 or len(outputs) != len(gradients) or not all(output.requires_grad for output in outputs):
            original(engine, buffer_id)
            return
        root = buffers[buffer_id] = common_root(outputs, gradients)
        engine.grad_layer = root.new_ones(())
        try:
            original(engine, buffer_id)
        finally:
            engine.grad_layer = gradients  # DeepSpeed's own protocol receives into these again

    edits.wrap(PipelineEngine, "_exec_backward_pass", from_one_root)


PATCH = Patch(
    id="pipeline-single-backward",
    fault="a stage runs one backward pass for each output, which repeats work and crashes reentrant checkpointing",
    affected=">=0.18.5",
    install=install,
    changes_numbers="only in rounding, and only if a stage has several differentiable outputs",
    configs=({"zero_stage": (0, 1)},),
    only_if="a stage of a PipelineModule has several differentiable outputs",
)
