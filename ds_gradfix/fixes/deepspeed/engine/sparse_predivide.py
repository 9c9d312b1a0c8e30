"""Average sparse gradients whatever `gradient_predivide_factor` is."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from .._overrides import overriding
from ..norms import seams


def _probe() -> None:
    seams.REDUCE_SPARSE.expect(uses=["sparse_all_gather"])
    mentions = seams.REDUCE_SPARSE.operands().count("gradient_predivide_factor")
    if mentions != 1:
        raise NotNeeded("sparse_allreduce uses the factor both ways, or not at all")


def _without_factor(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """The values are gathered, not summed, so there is no overflow for the factor to prevent."""
    PATCH.changed_results(f"sparse gradients were multiplied by {engine.gradient_predivide_factor():g}")
    with overriding(engine, gradient_predivide_factor=lambda: 1.0):
        return original(engine, *args, **kwargs)


def _multiplies(engine: Any) -> bool:
    return engine.gradient_predivide_factor() != 1 and engine.postscale_gradients() and engine.gradient_average


PATCH = Patch(
    id="engine-sparse-predivide",
    fault="sparse gradients are multiplied by gradient_predivide_factor, and were never divided by it",
    silent=True,
    configs=({"zero_stage": (0,), "predivide": (True,), "prescale": (False,)},),
    only_if="the model has an embedding with sparse=True, or any embedding and sparse_gradients is on",
    probe=_probe,
    handlers=(Handler(seams.REDUCE_SPARSE, _without_factor, concerns=_multiplies),),
)
