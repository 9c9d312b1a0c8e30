"""Let the schedule that overlaps the experts' communication pass over parts that need no gradient."""

from __future__ import annotations

from typing import Any, Sequence

from ....registry import Handler, NotNeeded, Original, Patch, Target
from .. import seams
from ..features import expect_module

_CALLER = Target("megatron.core.pipeline_parallel.utils:ScheduleNode._backward")


def _probe() -> None:
    expect_module("pipeline_parallel.combined_1f1b")
    if "_output_edges" in _CALLER.words() or "requires_grad" in _CALLER.words() | seams.NODE_BACKWARD.words():
        raise NotNeeded("ScheduleNode already leaves out the outputs that need no gradient")
    seams.NODE_BACKWARD.expect(starts_with=["self", "outputs", "output_grad"], uses=["run_backward"])


def _skip_constants(original: Original, node: Any, outputs: Sequence[Any], output_grad: Sequence[Any]) -> Any:
    live = [pair for pair in zip(outputs, output_grad) if pair[0] is not None and pair[0].requires_grad]
    if len(live) == len(outputs):
        return original(node, outputs, output_grad)
    PATCH.acted()
    if live:
        original(node, *zip(*live))
    return output_grad


PATCH = Patch(
    id="megatron-frozen-node",
    fault="overlap_moe_expert_parallel_comm crashes in backward behind a frozen embedding or layer",
    affected=">=0.14,<0.20.1",
    requires=("megatron-frozen-recompute",),  # or the crash would become untrained layers
    configs=({"overlap_experts": (True,)},),
    only_if="the embedding is frozen, as with LoRA",
    probe=_probe,
    handlers=(Handler(seams.NODE_BACKWARD, _skip_constants),),
)
