"""Make a pipeline's activation checkpointing give the gradients that the layers give without it."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ...registry import Edits, Patch, shape

FUNCTION = "activation_checkpoint_func"
ADAPTED = "_gradfix_checkpoints_adapted"  # tells pipeline-boundary that this forward pass came through here


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.module import PipelineModule

    from ._pipeline_blocks import checkpoint_block

    shape.expect(PipelineModule, "forward", uses=[FUNCTION, "activation_checkpoint_interval"])

    def forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if module.activation_checkpoint_interval <= 0:
            return original(module, *args, **kwargs)
        vars(module)[ADAPTED] = True
        # Swapped for the call only: the user chooses this function, and DeepSpeed tells its own apart by identity.
        chosen = getattr(module, FUNCTION)
        setattr(module, FUNCTION, functools.partial(checkpoint_block, module, chosen))
        try:
            return original(module, *args, **kwargs)
        finally:
            setattr(module, FUNCTION, chosen)

    edits.wrap(PipelineModule, "forward", forward)


PATCH = Patch(
    id="pipeline-checkpoint",
    fault="reentrant checkpointing drops the gradients of layers fed by integer, frozen, nested or complex values",
    affected="",
    install=install,
    silent=True,
    changes_numbers="only if checkpointed layers went untrained, such as an embedding, which now train",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/4274",),
    configs=({"zero_stage": (0, 1)},),
    only_if="a PipelineModule uses activation checkpointing",
)
