"""Let a stage with nothing to train take part in the optimizer's collectives."""

from __future__ import annotations

from ...registry import Edits, Patch, shape


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine

    from ._pipeline_placeholders import configure_optimizer, refuse_thawed_parameters

    shape.expect(PipelineEngine, "_configure_optimizer", takes=["client_optimizer", "model_parameters"])
    edits.wrap(PipelineEngine, "_configure_optimizer", configure_optimizer)
    edits.wrap(PipelineEngine, "_exec_reduce_tied_grads", refuse_thawed_parameters)


PATCH = Patch(
    id="pipeline-idle-stage",
    fault="a stage with nothing to train crashes or hangs under ZeRO-1, fp16 and bf16",
    affected="",
    install=install,
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/5071",),
    configs=({"zero_stage": (1,)}, {"zero_stage": (0,), "precision": ("fp16", "bf16")}),
    only_if="a stage of a PipelineModule has no trainable parameter in one of the optimizer's groups",
)
