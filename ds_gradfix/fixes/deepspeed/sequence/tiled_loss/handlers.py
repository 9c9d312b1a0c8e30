"""Stock runs each tile's backward inside its forward, before the loss's factor is known. Run it in backward instead.

That computes the tiles twice. So a model whose first pass has no factor goes back to stock's way.
"""

from __future__ import annotations

import contextlib
import functools
from types import SimpleNamespace
from typing import Any, Callable

import torch

from .....errors import GradfixError
from .....registry import Field, Original
from ...autocast.present import present_autocast
from ...passes.record import live_engines
from . import PATCH

_HAS_NO_FACTOR: Field[bool] = Field(PATCH.id, bool)  # on the first of the weights


def forward(original: Original, ctx: Any, fn: Callable[..., Any], module: Any, x: torch.Tensor, *rest: Any) -> Any:
    trained = [param for param in rest[3] or () if param.requires_grad]
    ctx.gradfix_weight, ctx.gradfix_tiles = trained[0] if trained and x.requires_grad else None, None
    if ctx.gradfix_weight is None or _HAS_NO_FACTOR.get(ctx.gradfix_weight):
        return original(ctx, fn, module, x, *rest)
    loss = original(ctx, functools.partial(_without_graph, fn), module, x.detach(), *rest)
    ctx.gradfix_tiles = functools.partial(_input_gradient, original, present_autocast(), fn, module, rest)
    ctx.save_for_backward(x)
    return loss


def _without_graph(fn: Callable[..., Any], *args: Any) -> Any:
    """0.17.4 runs each tile's backward in any case."""
    with torch.no_grad():
        return fn(*args).requires_grad_()


def _input_gradient(
    forward: Original, autocast: Any, fn: Callable[..., Any], module: Any, rest: Any, x: torch.Tensor, factor: Any
) -> torch.Tensor:
    def weighted(*args: Any) -> Any:
        with (autocast or contextlib.nullcontext)():
            return fn(*args) * factor

    saved: list[torch.Tensor] = []
    forward(SimpleNamespace(save_for_backward=saved.append), weighted, module, x.detach().requires_grad_(), *rest)
    return saved[0]


def _may_get_a_factor() -> bool:
    """Its ranks weigh their losses by their counts of tokens, and may all have the same count at first."""
    return any(engine.sequence_parallel_size > 1 for engine in live_engines())


def backward(original: Original, ctx: Any, *gradients: torch.Tensor) -> Any:
    weight, tiles, factor = ctx.gradfix_weight, ctx.gradfix_tiles, gradients[0]
    if weight is None:
        return original(ctx, *gradients)
    has_factor = bool(factor != 1)  # stock waits for the device here too
    if tiles is None:
        if has_factor:
            raise GradfixError(
                f"the result of TiledFusedLogitsLoss counts {float(factor):g} times in this pass, and its weights have "
                "already got their gradient without that factor, since the first pass had none. Apply the factor "
                "inside the function that computes a tile's loss."
            )
        return None, None, ctx.saved_tensors[0], *[None] * 5
    if _HAS_NO_FACTOR.get(weight) is None:
        _HAS_NO_FACTOR.set(weight, not (has_factor or _may_get_a_factor()))
    if has_factor:
        PATCH.changed_results(on_every_rank=False)
    return None, None, tiles(ctx.saved_tensors[0], factor), *[None] * 5
