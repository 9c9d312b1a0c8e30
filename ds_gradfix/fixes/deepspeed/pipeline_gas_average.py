"""Average a pipeline's gradients over its micro-batches, on the releases that sum them."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.pipe.engine import PipelineEngine

    if hasattr(DeepSpeedEngine, "_backward_prologue_per_tensor"):
        raise NotNeeded("this build divides in hooks, whether or not it reduces gradients")
    name = "_backward_prologue" if hasattr(DeepSpeedEngine, "_backward_prologue") else "backward"
    scaling = shape.expect(DeepSpeedEngine, name, uses=["_scale_loss_by_gas", "scale_wrt_gas"])
    if "do_gradient_reduction" not in shape.words(scaling):
        raise NotNeeded("scaling the loss does not depend on gradient reduction in this build")
    shape.expect(DeepSpeedEngine, "backward", takes=["loss", "scale_wrt_gas"])
    own_scaling = ["_scale_loss_by_gas", "gradient_accumulation_steps", "micro_batches"]
    for method in ("_exec_forward_pass", "_exec_backward_pass", "_exec_reduce_grads"):
        shape.expect(PipelineEngine, method, lacks=own_scaling)
    later_arguments = shape.parameters(DeepSpeedEngine.backward)[2:]

    def divide_once(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(engine, PipelineEngine) or engine.gradient_accumulation_steps() == 1:
            return original(engine, loss, *args, **kwargs)
        options, override = {**dict(zip(later_arguments, args)), **kwargs}, engine.scale_wrt_gas
        if options.get("scale_wrt_gas", True) if override is None else override:
            loss = engine._scale_loss_by_gas(loss.float())
        # Told not to, a build that holds the fix cannot divide again.
        engine.scale_wrt_gas = False
        try:
            return original(engine, loss, *args, **kwargs)
        finally:
            engine.scale_wrt_gas = override

    edits.wrap(DeepSpeedEngine, "backward", divide_once)


PATCH = Patch(
    id="pipeline-gas-average",
    fault="a pipeline sums its gradients over micro-batches instead of averaging them",
    affected=">=0.16.0,<0.18.3",
    fixed_in="0.18.3",
    install=install,
    silent=True,
    changes_numbers="pipeline gradients are now smaller by a factor of gradient_accumulation_steps",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7773",),
    configs=({"zero_stage": (0, 1), "accumulation": (True,)},),
    only_if="the model is a PipelineModule",
)
