"""Move the earlier stages' gradients to where ZeRO-1 reads them, when it sums them in another dtype."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape


def _then_add_to_the_sums(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if getattr(engine.optimizer, "use_grad_accum_attribute", False):
        engine.optimizer.fill_grad_accum_attribute()  # clears what it adds, so it never counts a gradient twice


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    if hasattr(DeepSpeedZeroOptimizer, "_fill_param_grad_accum_attribute"):
        raise NotNeeded("a hook on each parameter fills the sums in this build")
    shape.expect(DeepSpeedZeroOptimizer, "fill_grad_accum_attribute", uses=["grad_accum", "grad"])
    edits.wrap(PipelineEngine, "_exec_backward_pass", _then_add_to_the_sums)


PATCH = Patch(
    id="pipeline-fp32-sums",
    fault="with fp16, ZeRO-1 and fp32 gradient sums, only the last stage of a pipeline trains",
    affected="<0.16.5",
    fixed_in="0.16.5",
    install=install,
    silent=True,
    changes_numbers="with fp16, ZeRO-1 and fp32 gradient sums, the earlier stages of a pipeline now train",
    configs=({"zero_stage": (1,), "precision": ("fp16",), "fp32_sums": (True,)},),
    only_if="the model is a PipelineModule with two or more stages",
)
