"""Lightning leaves accumulation to DeepSpeed, and yet divides the loss and counts the batches as if it did not."""

from __future__ import annotations

import functools
from typing import Any

from ...registry import Edits, Handler, NotNeeded, Original, Patch, Seam, Target, Unrecognised
from ...views.engine import Engine
from ...views.trainers import LightningModule, Strategy


class Accumulation:
    """The patch for one of Lightning's two packages, which hold the same code."""

    def __init__(self, patch_id: str, package: str, backward: Seam, accumulates: Seam) -> None:
        self._package, self._backward, self._accumulates = package, backward, accumulates
        self.patch = Patch(
            id=patch_id,
            fault="Lightning and DeepSpeed both divide by accumulate_grad_batches, so gradients are too small",
            silent=True,
            changes_numbers="gradients are divided by accumulate_grad_batches once",
            only_if=f"{package}'s Trainer runs the job, with accumulate_grad_batches above 1",
            probe=self._probe,
            handlers=(Handler(backward, self._follow_lightning), Handler(accumulates, _unless_last_batch)),
        )

    def _first_of(self, *paths: str) -> Target:
        """Classes and modules were renamed in 2.0 and 2.1."""
        for target in (Target(f"{self._package}.{path}") for path in paths):
            if target.exists():
                return target
        raise Unrecognised(f"{self._package}.{paths[0]} does not exist")

    def _probe(self) -> None:
        to_engine = self._first_of(
            "plugins.precision.deepspeed:DeepSpeedPrecision.backward",
            "plugins.precision.deepspeed:DeepSpeedPrecisionPlugin.backward",
        )
        if "scale_wrt_gas" in to_engine.words():
            raise NotNeeded("the precision plugin tells DeepSpeed whether to divide")
        # These words would show an attempt at a fix, and ours on top of that would make gradients too large.
        of_a_fix = ["handles_gradient_accumulation", "gradient_accumulation_steps", "scale_wrt_gas"]
        for unaware in (to_engine, self._backward):
            unaware.expect(uses=["backward", "kwargs"], lacks=[*of_a_fix, "accumulate_grad_batches"])
        self._first_of(
            "loops.optimization.automatic:_AutomaticOptimization._training_step",
            "loops.optimization.optimizer_loop:OptimizerLoop._training_step",
        ).expect(uses=["from_training_step_output", "accumulate_grad_batches"], lacks=of_a_fix)
        self._accumulates.expect(uses=["_num_ready_batches_reached", "handles_gradient_accumulation"])

    def _follow_lightning(
        self, original: Original, strategy: Strategy, closure_loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        module = strategy.lightning_module
        if module is None or (engine := _accumulating_engine(module)) is None:
            return original(strategy, closure_loss, *args, **kwargs)
        if not module.trainer.fit_loop._should_accumulate() and not engine.is_gradient_accumulation_boundary():
            engine.micro_steps += -(engine.micro_steps + 1) % engine.gradient_accumulation_steps()
            self.patch.changed_results("the batches that an epoch leaves over get a step of their own")
        edits = Edits()
        edits.set(engine, "backward", functools.partial(self._divide_once, engine, engine.backward, closure_loss))
        try:
            return original(strategy, closure_loss, *args, **kwargs)
        finally:
            edits.undo()

    def _divide_once(
        self, engine: Engine, backward: Original, divided: Any, loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A script that hands DeepSpeed another tensor, or says itself whether to divide, has mended the fault."""
        if (
            loss is not divided
            or len(args) > 1
            or "scale_wrt_gas" in kwargs
            or vars(engine).get("scale_wrt_gas") is not None
        ):
            return backward(loss, *args, **kwargs)
        self.patch.changed_results(f"gradients were {engine.gradient_accumulation_steps()} times too small")
        return backward(loss, *args, scale_wrt_gas=False, **kwargs)


def _unless_last_batch(original: Original, loop: Any) -> bool:
    """Lightning ends a step with the epoch, except under a strategy that accumulates by itself."""
    is_last = loop._num_ready_batches_reached() and _accumulating_engine(loop.trainer.lightning_module) is not None
    return bool(original(loop)) and not is_last


def _accumulating_engine(module: LightningModule) -> Engine | None:
    """DeepSpeed's engine, if it and Lightning's loop accumulate over the same number of batches."""
    trainer = getattr(module, "_trainer", None)
    if not getattr(getattr(trainer, "strategy", None), "handles_gradient_accumulation", False):
        return None
    engine, steps = module.trainer.strategy.model, module.trainer.accumulate_grad_batches
    if not (module.automatic_optimization and steps > 1 and hasattr(type(engine), "gradient_accumulation_steps")):
        return None
    return engine if engine.gradient_accumulation_steps() == steps else None
