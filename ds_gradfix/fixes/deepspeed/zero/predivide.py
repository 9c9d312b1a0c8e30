"""Keep `gradient_predivide_factor` from the one value at which ZeRO forgets to undo it."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.zero import replicas_of
from ..autocast.seams import BUILD_ZERO
from ..stage3.seams import OPTIMIZER as STAGE3

_REDUCE = Target(f"{STAGE3}._DeepSpeedZeroOptimizer_Stage3__avg_scatter_contiguous_grads")


def _probe() -> None:
    _REDUCE.expect(uses=["postscale_gradients", "gradient_predivide_factor"])
    # Fixed code compares the factor with 1.0 on both sides of the sum.
    if [operand for operand in _REDUCE.operands() if isinstance(operand, float)].count(1.0) > 1:
        raise NotNeeded("ZeRO-3 undoes the factor whatever its value")


def _choose_factor(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    optimizer = original(engine, *args, **kwargs)
    factor = getattr(optimizer, "gradient_predivide_factor", 1)
    if factor == 1 or not optimizer.postscale_gradients or factor != replicas_of(optimizer):
        return optimizer
    if engine.zero_optimization_stage() == 3:  # which divides by the ranks before the sum in any case
        optimizer.gradient_predivide_factor = 1.0
        PATCH.changed_results(f"gradients were {factor:g} times too small")
    elif optimizer.contiguous_gradients and optimizer.sequence_parallel_size > 1:
        optimizer.gradient_predivide_factor = factor / optimizer.sequence_parallel_size
        PATCH.changed_results(f"gradients were {optimizer.sequence_parallel_size} times too small")
    return optimizer


PATCH = Patch(
    id="zero-predivide",
    fault="ZeRO does not undo a gradient_predivide_factor that equals the number of ranks",
    affected="<0.20.2",
    silent=True,
    configs=({"zero_stage": (1, 2, 3), "predivide": (True,), "prescale": (False,)},),
    only_if="the factor equals the number of data-parallel ranks; under ZeRO-1/2, with sequence parallelism",
    probe=_probe,
    handlers=(Handler(BUILD_ZERO, _choose_factor),),
)
