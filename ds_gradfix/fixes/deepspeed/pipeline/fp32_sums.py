"""Move the earlier stages' gradients to where ZeRO-1 reads them, when it sums them in another dtype."""

from __future__ import annotations

from typing import Any, cast

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.pipeline import PipelineEngine
from ....views.zero import Zero
from ..zero.seams import OPTIMIZER
from . import seams


def _probe() -> None:
    if Target(f"{OPTIMIZER}._fill_param_grad_accum_attribute").exists():
        raise NotNeeded("a hook on each parameter fills the sums in this build")
    Target(f"{OPTIMIZER}.fill_grad_accum_attribute").expect(uses=["grad_accum", "grad"])


def _sums_in_another_dtype(engine: PipelineEngine) -> bool:
    return getattr(engine.optimizer, "use_grad_accum_attribute", False)


def _then_add_to_the_sums(original: Original, engine: PipelineEngine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    cast(Zero, engine.optimizer).fill_grad_accum_attribute()  # clears what it adds, so nothing counts twice
    if not engine.is_last_stage():
        PATCH.changed_results()


PATCH = Patch(
    id="pipeline-fp32-sums",
    fault="with fp16, ZeRO-1 and grad_accum_dtype, only the last stage of a pipeline trains",
    affected="<0.16.5",
    silent=True,
    changes_numbers="with fp16, ZeRO-1 and grad_accum_dtype, the earlier stages of a pipeline now train",
    configs=({"zero_stage": (1,), "precision": ("fp16",), "fp32_sums": (True,)},),
    only_if="the model is a PipelineModule with two or more stages",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD, _then_add_to_the_sums, concerns=_sums_in_another_dtype),),
)
