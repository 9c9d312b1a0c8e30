"""From 0.16.0 to 0.18.2, `engine.backward` divides the loss by the accumulation steps only if it also reduces."""

from __future__ import annotations

from ....registry import NotNeeded, Patch, Target
from ....views.engine import Engine
from ..passes.weight import Weight
from . import seams


def expect_division_only_when_reducing() -> None:
    if seams.DIVIDE_AT_OUTPUT.exists():
        raise NotNeeded("this build divides in hooks, whether or not it reduces gradients")
    if not Target(f"{seams.ENGINE}.no_sync").exists():
        raise NotNeeded("this build is older than no_sync, with which the fault came")
    seams.BACKWARD.expect(takes=["loss", "scale_wrt_gas"])
    divider = seams.PROLOGUE if seams.PROLOGUE.exists() else seams.BACKWARD
    divider.expect(uses=["_scale_loss_by_gas", "scale_wrt_gas", "do_gradient_reduction"])


def divide_first(patch: Patch, engine: Engine, weight: Weight) -> None:
    """Divide the loss here, unless the script has asked for no division."""
    override = engine.scale_wrt_gas
    if weight.asks_for_division() if override is None else override:
        steps = weight.own.divided_by = engine.gradient_accumulation_steps()
        weight.loss = engine._scale_loss_by_gas(weight.loss.float())
        size = f"the gradients of unreduced micro-batches were {steps} times too large"
        patch.changed_results(size, on_every_rank=not engine.pipeline_parallelism)  # only a last stage has the loss
    # Turn DeepSpeed's own division off, so that a build with the upstream fix does not divide a second time.
    engine.scale_wrt_gas = False
    weight.undo.append(lambda: setattr(engine, "scale_wrt_gas", override))
