"""Broadcast a contiguous copy of a weight whose bytes cannot be viewed, as those of a channels-last one cannot."""

from __future__ import annotations

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from .seams import BROADCAST_MODEL


def _probe() -> None:
    if not BROADCAST_MODEL.words() & {"uint8", "view_as_uint8"}:
        raise NotNeeded("weights are broadcast in their own dtype")


def _through_copies(original: Original, engine: Engine) -> None:
    import torch

    strided = [(p, p.data) for p in engine.module.parameters() if p.dim() and not p.is_sparse and p.stride(-1) != 1]
    for param, values in strided:
        PATCH.acted()
        param.data = values.clone(memory_format=torch.contiguous_format)
    original(engine)
    for param, values in strided:
        param.data = values.copy_(param.data)


PATCH = Patch(
    id="engine-channels-last",
    fault="initialize crashes on a weight that is channels-last or transposed",
    affected=">=0.19.8",
    only_if="a weight's last dimension is not contiguous",
    probe=_probe,
    handlers=(Handler(BROADCAST_MODEL, _through_copies),),
)
