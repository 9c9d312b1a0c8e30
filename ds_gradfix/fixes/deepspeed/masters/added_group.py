"""Stop a job that has added a parameter group which the optimizer's wrapper knows nothing of."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Field, Handler, Original, Patch
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import as_fp16_optimizer, wrapper_of
from ..passes import events
from ..zero.names import names_in
from . import seams


def _count_groups(original: Original, engine: Engine, optimizer: Any) -> Any:
    wrapper = original(engine, optimizer)
    _GROUPS.set(engine, len(optimizer.param_groups))
    return wrapper


def _is_wrapped(engine: Engine) -> bool:
    return wrapper_of(engine.optimizer).wraps and _GROUPS.get(engine) is not None


def _added(engine: Engine) -> list[Param]:
    groups = wrapper_of(engine.optimizer).inner().param_groups[_GROUPS.of(engine) :]
    return [param for group in groups for param in group["params"] if param.requires_grad]


def _refuse_unless_plain(engine: Engine) -> None:
    """Without ZeRO, a loss scale or clipping, the inner optimizer finds the right gradients in `.grad`."""
    if not (added := _added(engine)):
        return
    is_plain = not (engine.fp16_enabled() or engine.gradient_clipping())
    if not (is_plain and as_fp16_optimizer(engine.optimizer)):
        PATCH.acted()
        raise GradfixError(
            f"{names_in(engine.module, added) or 'a parameter'} joined the optimizer after deepspeed.initialize, and "
            "would not be unscaled, clipped or partitioned with the others. Give the optimizer all its groups first. "
            "To train one only later, freeze it after initialize, or start its learning rate at 0."
        )


def _clear_added(engine: Engine, was_skipped: bool) -> None:
    """The wrapper clears only its own groups."""
    for param in _added(engine):
        param.grad = None
        PATCH.acted()


PATCH = Patch(
    id="engine-added-group",
    fault="a parameter group that is added after initialize is never trained, or stepped with the loss scale in it",
    silent=True,
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}),
    only_if="the script calls add_param_group after deepspeed.initialize",
    probe=lambda: seams.CHOOSE_WRAPPER.expect(starts_with=["self", "basic_optimizer"]),
    handlers=(Handler(seams.CHOOSE_WRAPPER, _count_groups),),
    listeners=(
        events.before_update.calls(_refuse_unless_plain, concerns=_is_wrapped),
        events.after_update.calls(_clear_added, concerns=_is_wrapped),
    ),
)
_GROUPS = Field(PATCH.id, lambda engine: 0)
