"""Recompute the tiles of a sequence as forward computed them: under its autocast, and as many as there are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from ....registry import Handler, Original, Patch
from ..autocast.present import present_autocast
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.MLP_BACKWARD.expect(uses=["fn", "shards", "chunk", "ds_grad_is_ready"], lacks=["autocast"])
    seams.COMPUTE_BACKWARD.expect(uses=["fn"], lacks=["autocast"])


class _Recomputation:
    """Turns autocast on only after a dtype error, so that a function that runs without it keeps stock's results."""

    def __init__(self, function: Callable[..., Any], autocast: Callable[[], Any]) -> None:
        self._function, self._autocast, self._needs_autocast = function, autocast, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._needs_autocast:
            try:
                return self._function(*args, **kwargs)
            except RuntimeError as error:
                if "type" not in str(error):
                    raise
            self._needs_autocast = True
            PATCH.acted()
        with self._autocast():
            return self._function(*args, **kwargs)


def _note_autocast(original: Original, ctx: Any, *args: Any) -> Any:
    result = original(ctx, *args)
    if autocast := present_autocast():
        ctx.fn = _Recomputation(ctx.fn, autocast)
    return result


def _count_the_tiles(original: Original, ctx: Any, gradient: torch.Tensor) -> Any:
    """`chunk` may give fewer tiles than it is asked for. ZeRO then waits for a last one that never comes."""
    rows = gradient.shape[:-1].numel() if seams.MLP_BACKWARD.used("hidden_size") else gradient.shape[1]
    count = len(range(0, rows, -(-rows // ctx.shards) or 1))
    if 0 < count < ctx.shards:
        ctx.shards = count
        if any(hasattr(param, "ds_id") for param in ctx.compute_params):
            PATCH.changed_results("ZeRO-3 never reduced the weights of a TiledMLP", on_every_rank=False)
        else:
            PATCH.acted()
    return original(ctx, gradient)


PATCH = Patch(
    id="sequence-tile-recompute",
    fault="TiledMLP crashes in backward under autocast, and is not trained if its rows fill fewer tiles than asked for",
    affected=">=0.17.0",
    silent=True,
    only_if="the model uses TiledMLP or sequence_tiled_compute",
    probe=_probe,
    handlers=(
        Handler(seams.MLP_FORWARD, _note_autocast),
        Handler(seams.COMPUTE_FORWARD, _note_autocast),
        Handler(seams.MLP_BACKWARD, _count_the_tiles),
    ),
)
