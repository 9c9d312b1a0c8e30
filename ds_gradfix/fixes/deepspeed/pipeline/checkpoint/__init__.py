"""Make a pipeline's activation checkpointing give the gradients that the layers give without it."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .. import seams

_blocks = lazy_module(f"{__name__}.blocks")


PATCH = Patch(
    id="pipeline-checkpoint",
    fault="reentrant checkpointing drops the gradients of layers fed by integer, frozen, nested or complex values",
    silent=True,
    configs=({"zero_stage": (0, 1)},),
    only_if="a PipelineModule uses activation checkpointing",
    probe=lambda: seams.MODULE_FORWARD.expect(uses=["activation_checkpoint_func", "activation_checkpoint_interval"]),
    handlers=(Handler(seams.MODULE_FORWARD, _blocks.with_adapted_checkpoints),),
)
