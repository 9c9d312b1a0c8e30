"""Give the weights under `TiledFusedLogitsLoss` the gradient that reaches its result."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    seams.LOSS_FORWARD.expect(
        starts_with=["ctx", "fn", "self", "x", "y", "mask", "shards", "compute_params"],
        uses=["backward", "save_for_backward", "incoming_grad"],
    )
    seams.LOSS_BACKWARD.expect(uses=["saved_tensors"], lacks=["compute_params", "fn"])


PATCH = Patch(
    id="sequence-tiled-loss",
    fault="TiledFusedLogitsLoss gives its own weights a gradient that ignores accumulation and the loss scale",
    affected=">=0.17.4",
    silent=True,
    changes_numbers="the weights under TiledFusedLogitsLoss get their gradient with the loss's factor",
    only_if="the model computes its loss with that class, and the result is divided, weighted or scaled",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.LOSS_FORWARD, _handlers.forward), Handler(seams.LOSS_BACKWARD, _handlers.backward)),
)
