"""Stop a job that trains a weight which the optimizer's wrapper dropped because it was frozen."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from ....errors import GradfixError
from ....registry import Field, Handler, Original, Patch
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import wrapper_of
from ..engine.seams import TAKE_STEP
from ..zero.names import names_in
from . import seams


def _note_frozen(original: Original, engine: Engine, optimizer: Any) -> Any:
    _FROZEN.set(engine, [p for group in optimizer.param_groups for p in group["params"] if not p.requires_grad])
    return original(engine, optimizer)


def _left_out(engine: Engine) -> list[Param]:
    wrapper = wrapper_of(engine.optimizer)
    if not wrapper.wraps:
        return []
    held = set(map(id, wrapper.parameters()))
    return [param for param in _FROZEN.of(engine) if id(param) not in held]


def _refuse_thawed(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    thawed = [param for param in filter(attrgetter("requires_grad"), _LEFT_OUT.of(engine)) if param.grad is not None]
    if thawed:
        PATCH.acted()
        raise GradfixError(
            f"{names_in(engine.module, thawed)} got a gradient but would never be updated: DeepSpeed dropped from the "
            "optimizer what was frozen during deepspeed.initialize. Leave such weights trainable until initialize has "
            "returned and freeze them then, or build a new engine after unfreezing them."
        )
    return original(engine, *args, **kwargs)


PATCH = Patch(
    id="engine-thawed-weights",
    fault="a weight that was frozen during initialize is never trained, though it is in the optimizer and thawed",
    silent=True,
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}),
    only_if="the script unfreezes a weight after deepspeed.initialize",
    probe=lambda: seams.CHOOSE_WRAPPER.expect(starts_with=["self", "basic_optimizer"]),
    handlers=(
        Handler(seams.CHOOSE_WRAPPER, _note_frozen),
        Handler(TAKE_STEP, _refuse_thawed, concerns=lambda engine: bool(_LEFT_OUT.of(engine))),
    ),
)
_FROZEN: Field[list[Param]] = Field(PATCH.id, lambda engine: [])
_LEFT_OUT: Field[list[Param]] = Field(PATCH.id, _left_out)
