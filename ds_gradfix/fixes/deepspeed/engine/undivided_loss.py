"""From 0.16.0 to 0.18.2, `engine.backward` divides the loss by the accumulation steps only if it also reduces."""

from __future__ import annotations

from typing import Any

from ....registry import NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from . import seams


def expect_division_only_when_reducing() -> None:
    if seams.DIVIDE_AT_OUTPUT.exists():
        raise NotNeeded("this build divides in hooks, whether or not it reduces gradients")
    if not Target(f"{seams.ENGINE}.no_sync").exists():
        raise NotNeeded("this build is older than no_sync, with which the fault came")
    seams.BACKWARD.expect(takes=["loss", "scale_wrt_gas"])
    divider = seams.PROLOGUE if seams.PROLOGUE.exists() else seams.BACKWARD
    divider.expect(uses=["_scale_loss_by_gas", "scale_wrt_gas", "do_gradient_reduction"])


def divide_first(patch: Patch, original: Original, engine: Engine, loss: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `backward` with the loss divided here, unless the script has asked for no division."""
    override = engine.scale_wrt_gas
    asked = seams.BACKWARD.by_name((engine, loss, *args), kwargs).get("scale_wrt_gas", True)
    if asked if override is None else override:
        loss = engine._scale_loss_by_gas(loss.float())
        size = f"the gradients of unreduced micro-batches were {engine.gradient_accumulation_steps()} times too large"
        patch.changed_results(size, on_every_rank=not engine.pipeline_parallelism)  # only a last stage has the loss
    # Told not to, a build that holds the fix cannot divide again.
    engine.scale_wrt_gas = False
    try:
        return original(engine, loss, *args, **kwargs)
    finally:
        engine.scale_wrt_gas = override
