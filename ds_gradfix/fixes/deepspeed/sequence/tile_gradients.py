"""Give each tile of a batch its own part of the gradient, and its share of a mean."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from . import seams

if TYPE_CHECKING:
    import torch

_ARGUMENTS_BEFORE_THE_TENSORS = 9  # of SequenceTiledCompute


def _probe() -> None:
    if "output_reduction" in seams.COMPUTE_BACKWARD.words():
        raise NotNeeded("backward already knows of the mean")
    seams.COMPUTE_BACKWARD.expect(uses=["output_unshard_dimension", "grad_requiring_tensor_key_index"])
    seams.COMPUTE_FORWARD.expect(takes=["output_reduction"])


def _cuts_the_flat_gradient() -> bool:
    return "numel" in seams.MLP_BACKWARD.words()


def _tile_by_tile(gradient: torch.Tensor, count: int) -> torch.Tensor:
    """Lay the tiles end to end. Stock cuts memory into consecutive pieces, which are tiles only for a batch of one."""
    import torch

    return torch.cat([tile.reshape(-1) for tile in gradient.chunk(count, 1)]).view(gradient.shape)


def _sequence_by_sequence(gradient: torch.Tensor, count: int) -> torch.Tensor:
    import torch

    tiles = gradient.chunk(count, 1)
    pieces = gradient.reshape(-1).split([tile.numel() for tile in tiles])
    return torch.cat([piece.view(tile.shape) for piece, tile in zip(pieces, tiles)], 1)


def _in_tile_order(original: Original, ctx: Any, gradient: torch.Tensor, is_tiled: bool, position: int) -> Any:
    """`position` is the index of the tiled input's gradient among the results."""
    is_mixed = is_tiled and len(gradient) > 1 and ctx.shards > 1
    results = list(original(ctx, _tile_by_tile(gradient, ctx.shards) if is_mixed else gradient))
    if len(results[position]) > 1 and ctx.shards > 1:
        PATCH.changed_results("each tile got the gradients of other positions in the batch", on_every_rank=False)
        results[position] = _sequence_by_sequence(results[position], ctx.shards)
    return tuple(results)


def _mlp_backward(original: Original, ctx: Any, gradient: torch.Tensor) -> Any:
    return _in_tile_order(original, ctx, gradient, is_tiled=True, position=2)


def _note_reduction(original: Original, *args: Any) -> Any:
    given = seams.COMPUTE_FORWARD.by_name(args, {})
    given["ctx"].gradfix_is_mean = given["output_reduction"] == "mean"
    return original(*args)


def _compute_backward(original: Original, ctx: Any, gradient: torch.Tensor) -> Any:
    if getattr(ctx, "gradfix_is_mean", False) and ctx.shards > 1:
        PATCH.changed_results(f"the gradient of a mean over tiles was {ctx.shards} times too large")
        gradient = gradient / ctx.shards
    if not seams.COMPUTE_BACKWARD.used("numel"):
        return original(ctx, gradient)
    position = _ARGUMENTS_BEFORE_THE_TENSORS + ctx.grad_requiring_tensor_key_index
    return _in_tile_order(original, ctx, gradient, ctx.output_unshard_dimension != 0, position)


PATCH = Patch(
    id="sequence-tile-gradients",
    fault="TiledMLP and sequence_tiled_compute give wrong gradients for a batch over 1, or for a mean",
    affected=">=0.17.0,<0.17.4",
    silent=True,
    only_if="the model uses TiledMLP or sequence_tiled_compute",
    probe=_probe,
    handlers=(
        Handler(seams.MLP_BACKWARD, _mlp_backward, needed=_cuts_the_flat_gradient),
        Handler(seams.COMPUTE_FORWARD, _note_reduction),
        Handler(seams.COMPUTE_BACKWARD, _compute_backward),
    ),
)
