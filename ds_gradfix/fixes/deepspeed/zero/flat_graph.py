"""Keep autograd out of the flat buffer that holds ZeRO-1/2's weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    constructor = Target(f"{seams.OPTIMIZER}.__init__")
    if "flatten_on_accelerator" in constructor.words():  # renamed with the fix
        raise NotNeeded("the flat buffer is already detached")
    constructor.expect(uses=["flatten_on_gpu", seams.FLATTEN.name])


def _detached(original: Original, *args: Any, **kwargs: Any) -> torch.Tensor:
    flat = original(*args, **kwargs)
    if flat.requires_grad:
        PATCH.acted()
    return flat.detach()


PATCH = Patch(
    id="zero-flat-graph",
    fault="on gloo, ZeRO-1 and ZeRO-2 crash in the step on a view that is being modified in place",
    affected=">=0.18.7,<0.19.0",
    configs=({"zero_stage": (1, 2)},),
    only_if="the job trains on the CPU, on several ranks",
    probe=_probe,
    handlers=(Handler(seams.FLATTEN, _detached),),
)
