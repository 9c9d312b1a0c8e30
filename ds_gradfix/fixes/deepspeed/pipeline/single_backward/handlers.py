"""Join a stage's outputs under one root, and say what separate passes would have done."""

from __future__ import annotations

import collections
import enum
from typing import Any, Sequence

import torch

from .....registry import Field, Original
from .....views.pipeline import PipelineEngine
from . import PATCH


class _Root(torch.autograd.Function):
    """A scalar whose backward pass gives each output its gradient."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return (None, *gradients)


class _Shared(enum.Enum):
    """What more than one of the separate passes would reach."""

    NOTHING_THAT_TRAINS = enum.auto()
    PARAMETER = enum.auto()
    REENTRANT_CHECKPOINT = enum.auto()


# By the number of outputs. Walking every micro-batch's graph would cost more than the log is worth.
_SHARED: Field[dict[int, _Shared]] = Field(PATCH.id, lambda engine: {})


def from_one_root(original: Original, engine: PipelineEngine, buffer_id: int) -> None:
    buffers, gradients = engine.pipe_buffers["outputs"], engine.grad_layer
    several = isinstance(buffers[buffer_id], tuple) and len(buffers[buffer_id]) > 1 and not engine.is_last_stage()
    if not several or engine.is_pipe_partitioned or engine.is_grad_partitioned:
        return original(engine, buffer_id)
    outputs = [output for output in buffers[buffer_id] if output.is_floating_point()]
    # A common root would hide an output without a graph, about which DeepSpeed's own pass complains.
    if len(outputs) < 2 or len(outputs) != len(gradients) or not all(output.requires_grad for output in outputs):
        return original(engine, buffer_id)
    root = buffers[buffer_id] = _Root.apply(gradients, *outputs)
    _report(engine, root, len(outputs))
    engine.grad_layer = root.new_ones(())
    try:
        original(engine, buffer_id)
    finally:
        engine.grad_layer = gradients  # DeepSpeed's own protocol receives into these again


def _report(engine: PipelineEngine, root: torch.Tensor, count: int) -> None:
    known = _SHARED.of(engine)
    if count not in known:
        known[count] = _shared_beneath(root)
    if known[count] is _Shared.REENTRANT_CHECKPOINT:
        PATCH.acted()
    elif known[count] is _Shared.PARAMETER:
        size = "only in rounding: a stage's outputs now share one backward pass, as in a single process"
        PATCH.changed_results(size, on_every_rank=False)


def _shared_beneath(root: torch.Tensor) -> _Shared:
    starts = root.grad_fn.next_functions if root.grad_fn else ()
    passes = collections.Counter(node for start, _ in starts for node in _reached_from(start))
    shared = [node for node, count in passes.items() if count > 1]
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in shared):
        return _Shared.REENTRANT_CHECKPOINT
    if any(isinstance(getattr(node, "variable", None), torch.nn.Parameter) for node in shared):
        return _Shared.PARAMETER
    return _Shared.NOTHING_THAT_TRAINS


def _reached_from(start: Any) -> set[Any]:
    reached, waiting = set(), [start]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return reached
