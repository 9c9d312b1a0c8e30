"""Train a selectively recomputed module, such as a layer norm, when everything before it is frozen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.megatron import SelectiveCheckpoint
from .. import seams
from ..backward import drops_out_of_graph, needs_gradient

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    if seams.CHECKPOINT.exists() and not seams.SELECTIVE_CHECKPOINT.exists():
        raise NotNeeded("there is no CheckpointWithoutOutput")
    if "requires_grad" in seams.SELECTIVE_CHECKPOINT.words():
        raise NotNeeded("CheckpointWithoutOutput.checkpoint already tests requires_grad")
    seams.SELECTIVE_CHECKPOINT.expect(starts_with=["self", "run_function"])
    seams.DISCARD_OUTPUT.expect(starts_with=["self", "hook_tensor"], uses=["resize_"])


def _run_plainly_if_needed(
    original: Original, checkpoint: SelectiveCheckpoint, run_function: Callable[..., Any], *inputs: Any
) -> Any:
    if not _RAN_PLAINLY.set(checkpoint, drops_out_of_graph(inputs)):
        return original(checkpoint, run_function, *inputs)
    outputs = run_function(*inputs)
    if needs_gradient(outputs):
        PATCH.changed_results(on_every_rank=False)
    return outputs


def _keep_plain_output(original: Original, checkpoint: SelectiveCheckpoint, hook_tensor: torch.Tensor) -> None:
    if not _RAN_PLAINLY.of(checkpoint):
        original(checkpoint, hook_tensor)
    elif hook_tensor.requires_grad:  # stock would recompute without the inputs, which autograd has not saved
        PATCH.acted()


PATCH = Patch(
    id="megatron-frozen-selective-recompute",
    fault="behind a frozen embedding, a selectively recomputed module crashes backward or gets no gradient",
    affected=">=0.12,<0.20.1",
    silent=True,
    changes_numbers="a selectively recomputed module with only frozen layers around it now trains",
    configs=({"discards_outputs": (True,)},),
    only_if='recompute_modules holds "layernorm", "moe_act" or "mla_up_proj", and the embedding is frozen',
    probe=_probe,
    handlers=(
        Handler(seams.SELECTIVE_CHECKPOINT, _run_plainly_if_needed),
        Handler(seams.DISCARD_OUTPUT, _keep_plain_output),
    ),
)
_RAN_PLAINLY = Field(PATCH.id, lambda checkpoint: False)
