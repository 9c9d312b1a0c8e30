"""Lightning leaves accumulation to DeepSpeed, and yet divides the loss and clears the gradients as if it did not."""

from __future__ import annotations

from typing import Any

from ... import log
from ...registry import Field, Handler, NotNeeded, Original, Patch, Seam, Target, Unrecognised
from ...views.engine import Engine
from ...views.trainers import LightningModule, Strategy


class Accumulation:
    """The patch for one of Lightning's two packages, which hold the same code."""

    def __init__(self, patch_id: str, package: str, backward: Seam, zero_grad: Seam) -> None:
        self._package, self._backward, self._zero_grad = package, backward, zero_grad
        self._has_own_backward = Field(patch_id, self._note_own_backward)
        self.patch = Patch(
            id=patch_id,
            fault="Lightning and DeepSpeed both divide by accumulate_grad_batches, so gradients are too small",
            silent=True,
            changes_numbers="gradients are divided by accumulate_grad_batches once",
            only_if=f"{package}'s Trainer runs the job, with accumulate_grad_batches above 1",
            probe=self._probe,
            handlers=(Handler(backward, self._divide_once), Handler(zero_grad, self._keep_unfinished_step)),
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
        self._zero_grad.expect(uses=["zero_grad"])

    def _note_own_backward(self, strategy: Strategy) -> bool:
        """A script that replaces `backward` may have mended the fault there, in a way that we cannot see."""
        for part in (strategy, strategy.precision_plugin):
            holder = next(each for each in (part, *type(part).__mro__) if "backward" in vars(each))
            if holder is part or not holder.__module__.startswith(f"{self._package}."):
                if log.rank() == 0:
                    log.say(
                        f"{self.patch.id} leaves the division to {type(part).__name__}.backward, which is the "
                        "script's own. Unless that passes scale_wrt_gas=False or multiplies the loss back, "
                        "gradients are divided by accumulate_grad_batches twice."
                    )
                return True
        return False

    def _divide_once(self, original: Original, strategy: Strategy, *args: Any, **kwargs: Any) -> Any:
        engine = _accumulating_engine(strategy.lightning_module)
        if engine is None or "scale_wrt_gas" in kwargs or vars(engine).get("scale_wrt_gas") is not None:
            return original(strategy, *args, **kwargs)
        if self._has_own_backward.of(strategy):
            return original(strategy, *args, **kwargs)
        self.patch.changed_results(f"gradients were {engine.gradient_accumulation_steps()} times too small")
        return original(strategy, *args, scale_wrt_gas=False, **kwargs)

    def _keep_unfinished_step(self, original: Original, module: LightningModule, *args: Any, **kwargs: Any) -> Any:
        """Lightning counts batches from the start of each epoch, while DeepSpeed's step runs on across its end."""
        engine = _accumulating_engine(module)
        if engine is None or engine.micro_steps % engine.gradient_accumulation_steps() == 0:
            return original(module, *args, **kwargs)
        if engine.zero_optimization_stage() != 2:  # zero_grad does not reach ZeRO-2's sums
            self.patch.changed_results("the first micro-batches of each step were dropped")
        return None


def _accumulating_engine(module: LightningModule | None) -> Engine | None:
    """DeepSpeed's engine, if it and Lightning's loop accumulate over the same number of batches."""
    trainer = getattr(module, "_trainer", None)
    if module is None or not getattr(getattr(trainer, "strategy", None), "handles_gradient_accumulation", False):
        return None
    engine, steps = module.trainer.strategy.model, module.trainer.accumulate_grad_batches
    if not (module.automatic_optimization and steps > 1 and hasattr(type(engine), "gradient_accumulation_steps")):
        return None
    return engine if engine.gradient_accumulation_steps() == steps else None
