"""Stop a job that trains a weight which the optimizer's wrapper dropped because it was frozen."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Iterable

from ....errors import GradfixError
from ....registry import Field, Handler, Original, Patch
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import wrapper_of
from ..engine.seams import CONFIGURE_OPTIMIZER, TAKE_STEP
from ..zero.names import names_in
from . import seams


def _frozen_in(groups: Iterable[Any]) -> list[Param]:
    members = (group["params"] if isinstance(group, dict) else [group] for group in groups)
    return [param for each in members if isinstance(each, (list, tuple)) for param in each if not param.requires_grad]


def _note_offered(original: Original, engine: Engine, client_optimizer: Any, model_parameters: Any) -> Any:
    """DeepSpeed builds its Muon without the frozen ones."""
    is_from_config = client_optimizer is None and isinstance(model_parameters, (list, tuple))
    _FROZEN.set(engine, _frozen_in(model_parameters) if is_from_config else [])
    return original(engine, client_optimizer, model_parameters)


def _note_frozen(original: Original, engine: Engine, optimizer: Any) -> Any:
    _FROZEN.of(engine).extend(_frozen_in(optimizer.param_groups))
    return original(engine, optimizer)


def _left_out(engine: Engine) -> list[Param]:
    frozen = {id(param): param for param in _FROZEN.of(engine)}
    held = set(map(id, wrapper_of(engine.optimizer).parameters())) if frozen else ()
    return [param for key, param in frozen.items() if key not in held]


def _refuse_thawed(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    thawed = [param for param in filter(attrgetter("requires_grad"), _LEFT_OUT.of(engine)) if param.grad is not None]
    if thawed and not set(map(id, wrapper_of(engine.optimizer).parameters())).issuperset(map(id, thawed)):
        PATCH.acted()
        raise GradfixError(
            f"{names_in(engine.module, thawed)} got a gradient but would never be updated: DeepSpeed dropped from the "
            "optimizer what was frozen during deepspeed.initialize. Leave such weights trainable until initialize has "
            "returned and freeze them then, or build a new engine after unfreezing them."
        )
    return original(engine, *args, **kwargs)


PATCH = Patch(
    id="engine-thawed-weights",
    fault="a weight that was frozen during initialize is never trained, though it is in the optimizer and unfrozen",
    silent=True,
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}, {"optimizer": ("muon",)}),
    only_if="the script unfreezes a weight after deepspeed.initialize",
    probe=lambda: seams.CHOOSE_WRAPPER.expect(starts_with=["self", "basic_optimizer"]),
    handlers=(
        Handler(CONFIGURE_OPTIMIZER, _note_offered),
        Handler(seams.CHOOSE_WRAPPER, _note_frozen),
        Handler(TAKE_STEP, _refuse_thawed, concerns=lambda engine: bool(_LEFT_OUT.of(engine))),
    ),
)
_FROZEN: Field[list[Param]] = Field(PATCH.id, lambda engine: [])
_LEFT_OUT: Field[list[Param]] = Field(PATCH.id, _left_out)
