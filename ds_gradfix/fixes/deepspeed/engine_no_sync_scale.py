"""Divide the loss by the accumulation steps also when its gradients are not reduced yet."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def _skips_division(engine: Any) -> bool:
    """Pipelines have their own patch, and DeepCompile is a case apart in DeepSpeed's code."""
    if engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt:
        return False
    deepcompile = getattr(engine, "is_deepcompile_active", None) or getattr(engine, "is_deepcompile_enabled", bool)
    return not engine.pipeline_parallelism and engine.gradient_accumulation_steps() > 1 and not deepcompile()


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect, parameters, words

    backward = expect(DeepSpeedEngine, "backward", takes=["loss", "scale_wrt_gas"])
    if "do_gradient_reduction" not in words(getattr(DeepSpeedEngine, "_backward_prologue", backward)):
        raise NotNeeded("DeepSpeedEngine.backward divides whether or not it reduces")
    option_names = parameters(backward)[2:]

    def divide_always(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if _skips_division(engine) and len(args) <= len(option_names):
            options = dict(**dict(zip(option_names, args)), **kwargs)
            if options.get("scale_wrt_gas", True) if engine.scale_wrt_gas is None else engine.scale_wrt_gas:
                return original(engine, engine._scale_loss_by_gas(loss.float()), **{**options, "scale_wrt_gas": False})
        return original(engine, loss, *args, **kwargs)

    edits.wrap(DeepSpeedEngine, "backward", divide_always)


PATCH = Patch(
    id="engine-no-sync-scale",
    fault="micro-batches inside no_sync are not divided by the accumulation steps, and so outweigh the last one",
    affected=">=0.16.0,<0.18.3",
    fixed_in="0.18.3",
    install=install,
    silent=True,
    changes_numbers="micro-batches inside no_sync are divided by the accumulation steps, as the others are",
    upstream=("https://github.com/deepspeedai/DeepSpeed/pull/6675",),
    configs=({"accumulation": (True,), "zero_stage": (0, 1)},),
    only_if="the script calls engine.backward inside engine.no_sync(), or turns enable_backward_allreduce off",
)
