"""Keep a checkpoint's inputs for a second backward pass, if the first was told to retain its graph."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ..passes import events
from . import seams

_INPUTS = ("deepspeed_saved_tensors", "non_tensor_args", "tensor_flags")
_MOVES_INPUTS = ("PARTITION_ACTIVATIONS", "CPU_CHECKPOINT")
_retaining: list[int] = []  # while a pass that keeps its graph runs: the ids of the live engines


def _probe() -> None:
    if "_get_current_graph_task_keep_graph" in seams.BACKWARD.words():
        raise NotNeeded("the checkpoint asks whether its graph is retained")
    seams.BACKWARD.expect(uses=[*_INPUTS, *_MOVES_INPUTS])


def _note_retaining(engine: Engine) -> Callable[[], None]:
    _retaining.append(id(engine))
    return functools.partial(_retaining.remove, id(engine))


def _can_keep_inputs() -> bool:
    from deepspeed.runtime.activation_checkpointing import checkpointing

    return bool(_retaining) and not any(getattr(checkpointing, setting) for setting in _MOVES_INPUTS)


def _keep_inputs(original: Original, ctx: Any, *gradients: Any) -> Any:
    inputs = {name: getattr(ctx, name) for name in _INPUTS}
    if inputs[_INPUTS[0]] is None:
        PATCH.acted()
        raise GradfixError(
            "a second backward pass has reached deepspeed.checkpointing.checkpoint, which let go of its inputs in the "
            "first. That needs retain_graph=True in the first pass, an engine, and neither "
            "partition_activations nor cpu_checkpointing. Or add the losses up, and run one pass."
        )
    result = original(ctx, *gradients)
    if _can_keep_inputs():
        PATCH.acted()
        vars(ctx).update(inputs)
    return result


PATCH = Patch(
    id="recompute-retained-graph",
    fault="a second backward pass through deepspeed.checkpointing ends in a TypeError, despite retain_graph",
    only_if="the model calls deepspeed.checkpointing.checkpoint, and the script passes retain_graph=True",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD, _keep_inputs),),
    listeners=(events.graph_retained.calls(_note_retaining),),
)
