"""Without ZeRO, make ranks that hold different parts of the model agree on an overflow of fp16 `torch_autocast`."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch
from ....views.engine import Engine
from ..engine.lifetime import confirm_peers
from ..engine.seams import TAKE_STEP
from .plain_step import groups_with_other_gradients, scales_without_zero, step_together


def _step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    confirm_peers(engine)
    if step_together(original, engine, *args, **kwargs):
        PATCH.changed_results()
    elif engine.pipeline_parallelism:
        PATCH.acted()


def _is_spread(engine: Engine) -> bool:
    return scales_without_zero(engine) and bool(groups_with_other_gradients(engine))


PATCH = Patch(
    id="engine-autocast-overflow",
    fault="with fp16 torch_autocast and no ZeRO, each stage, shard or expert rank has a loss scale of its own",
    affected=">=0.18.0",
    silent=True,
    changes_numbers="with fp16 torch_autocast, an overflow on one rank skips the step and halves the scale on all",
    configs=({"autocast": ("fp16",), "zero_stage": (0,)},),
    only_if="the model is a pipeline, or has tensor or expert parallelism",
    protocol=1,
    probe=lambda: TAKE_STEP.expect(uses=["torch_autocast_z0_gradscaler", "update"], lacks=["all_reduce"]),
    handlers=(Handler(TAKE_STEP, _step, concerns=_is_spread),),
)
