"""Average quantized gradients over all ranks. Stock sums them within a node, and averages only over the nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ....registry import Handler, NotNeeded, Original, Patch, Unrecognised
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.REDUCE_QUANTIZED.expect(starts_with=["tensors"], uses=["quantized_reduction", "chunk", "view"])
    operands = seams.REDUCE_QUANTIZED.operands()
    last_line = operands[operands.index("chunk") :]
    last_line = last_line[: last_line.index("view")]
    if "global_world_size" in last_line:
        raise NotNeeded("the sum is already divided by the number of ranks")
    if last_line.count("num_nodes") != 2:  # once as the number of chunks, once as the divisor
        raise Unrecognised("all_to_all_quant_reduce averages in an unknown way")


def _averaged(gradients: Sequence[torch.Tensor], shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    from deepspeed import comm
    from deepspeed.accelerator import get_accelerator

    per_node, ranks = get_accelerator().device_count(), comm.get_world_size()
    # Stock reduces vectors and sizes that do not divide evenly unquantized, and averages those rightly.
    quantized = [per_node > 1 and gradient.dim() != 1 and not gradient.numel() % (2 * ranks) for gradient in gradients]
    if any(quantized):
        PATCH.changed_results(f"the gradients of matrices were {per_node} times too large")
    return [shard / per_node if is_summed else shard for shard, is_summed in zip(shards, quantized)]


def _reduce(original: Original, tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    return _averaged(tensors, original(tensors, *args, **kwargs))


def _reduce_with_feedback(original: Original, params: Sequence[Any], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    return _averaged([param.grad for param in params], original(params, *args, **kwargs))


PATCH = Patch(
    id="zero-stage3-quantized-average",
    fault="zero_quantized_gradients makes the gradients of matrices too large by the number of GPUs in a node",
    affected="<0.20.2",
    silent=True,
    configs=({"zero_stage": (3,), "quantized_gradients": (True,)},),
    only_if="the job runs on several nodes, each with several GPUs",
    probe=_probe,
    handlers=(
        Handler(seams.REDUCE_QUANTIZED, _reduce),
        Handler(seams.REDUCE_QUANTIZED_WITH_FEEDBACK, _reduce_with_feedback),
    ),
)
