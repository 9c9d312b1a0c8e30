"""Give fp16 `torch_autocast` without ZeRO the loss scale that later releases give it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ..engine.seams import TAKE_STEP
from . import seams
from .plain_step import scales_without_zero, step_together

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    if "torch_autocast_z0_gradscaler" in TAKE_STEP.words():
        raise NotNeeded("the engine has a GradScaler of its own")
    seams.RUN_BACKWARD.expect(starts_with=["self", "loss"])


def _give_scaler(engine: Engine) -> weakref.ref[Engine]:
    """The attribute has the name that later releases use, since scripts and the check look for the scaler there."""
    import torch
    from deepspeed.accelerator import get_accelerator

    engine.torch_autocast_z0_gradscaler = torch.amp.GradScaler(device=get_accelerator().device_name())
    return weakref.ref(engine)


def _take_scaler(reference: weakref.ref[Engine]) -> None:
    if (engine := reference()) is not None:
        del engine.torch_autocast_z0_gradscaler


def _scale(original: Original, engine: Engine, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    _GIVEN.of(engine)
    PATCH.changed_results()
    return original(engine, engine.torch_autocast_z0_gradscaler.scale(loss), *args, **kwargs)


def _step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    _GIVEN.of(engine)
    step_together(original, engine, *args, **kwargs)


PATCH = Patch(
    id="engine-autocast-loss-scale",
    fault="fp16 torch_autocast without ZeRO has no loss scale, so small gradients are lost and an overflow is applied",
    affected=">=0.17.2,<0.18.0",
    silent=True,
    changes_numbers="fp16 torch_autocast without ZeRO gets a dynamic loss scale, and skips the steps that overflow",
    configs=({"autocast": ("fp16",), "zero_stage": (0,)},),
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.RUN_BACKWARD, _scale, concerns=scales_without_zero),
        Handler(TAKE_STEP, _step, concerns=scales_without_zero),
    ),
)
_GIVEN = Field(PATCH.id, _give_scaler, _take_scaler)
