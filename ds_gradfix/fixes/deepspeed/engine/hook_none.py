"""Let a None gradient through the hook that DeepSpeed puts on a model's outputs."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from . import seams


def _probe() -> None:
    seams.DIVIDE_AT_OUTPUT.expect(takes=["grad"], uses=["gradient_accumulation_steps"])
    try:
        seams.DIVIDE_AT_OUTPUT.try_on(gradient_accumulation_steps=lambda: 2, _scale_wrt_gas=True)(None)
    except TypeError:
        return
    raise NotNeeded("the hook already lets None through")


def _pass_none(original: Original, engine: Engine, grad: Any) -> Any:
    if grad is not None:
        return original(engine, grad)
    PATCH.acted()
    return None


PATCH = Patch(
    id="engine-hook-none",
    fault="backward crashes when one of the model's outputs gets no gradient",
    affected=">=0.18.3,<0.18.4",
    only_if="the model is compiled, or returns several results of one operation, and the loss ignores one of them",
    probe=_probe,
    handlers=(Handler(seams.DIVIDE_AT_OUTPUT, _pass_none),),
)
