"""Add the last micro-batch to the fp32 sums before they are reduced, not after."""

from __future__ import annotations

from typing import Any, cast

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ....views.optimizers import Bf16Optimizer
from ....views.wrappers import has_bf16_optimizer
from ..engine import seams as engine_seams
from ..passes import events
from . import seams


def _probe() -> None:
    if "BF16_Optimizer" in engine_seams.EPILOGUE.words():
        raise NotNeeded("DeepSpeedEngine._backward_epilogue already sums before it reduces")
    engine_seams.EPILOGUE.expect(uses=["allreduce_gradients", "backward_epilogue"])
    seams.BF16_EPILOGUE.expect(uses=["update_hp_grads"])


def _sum_first(engine: Engine) -> None:
    optimizer = cast(Bf16Optimizer, engine.optimizer)
    _SUMMED.drop(optimizer)  # the last epilogue may have raised
    optimizer.backward_epilogue()
    if engine.seq_dp_world_size > 1 and engine.enable_backward_allreduce and engine.is_gradient_accumulation_boundary():
        PATCH.changed_results()
    _SUMMED.set(optimizer, True)


def _sum_once(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    is_summed = _SUMMED.of(optimizer)
    _SUMMED.drop(optimizer)
    return None if is_summed else original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="engine-bf16-reduce-order",
    fault="bf16 with grad_accum_dtype reduces before it adds the last micro-batch, which other ranks never see",
    affected=">=0.18.3,<0.19.0",
    silent=True,
    changes_numbers="with bf16 and grad_accum_dtype, each step's last micro-batch is averaged over the ranks too",
    configs=({"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)},),
    probe=_probe,
    handlers=(Handler(seams.BF16_EPILOGUE, _sum_once),),
    listeners=(events.before_epilogue.calls(_sum_first, concerns=has_bf16_optimizer),),
)
_SUMMED = Field(PATCH.id, lambda optimizer: False)  # whether the sums already hold the running backward pass
