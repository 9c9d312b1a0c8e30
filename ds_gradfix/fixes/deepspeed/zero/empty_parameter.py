"""Leave parameters without elements out of the flat groups of ZeRO-1, ZeRO-2 and the bf16 optimizer."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator

from ....errors import GradfixError
from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.parameter import Param
from ..muon.seams import ZERO_INIT
from . import seams


def _probe() -> None:
    if "in_partition" in Target("deepspeed.utils.mixed_precision_linkage:_init_lp_to_hp_mapping").words():
        raise NotNeeded("an empty parameter already gets no fragment")
    ZERO_INIT.expect(starts_with=["self", "init_optimizer"], uses=["requires_grad"])
    seams.BF16_INIT.expect(starts_with=["self", "init_optimizer"])


@contextlib.contextmanager
def _frozen(params: Iterable[Param]) -> Iterator[None]:
    """The freeze must not last: scripts use an empty parameter to make a checkpoint's output need a gradient."""
    trainable = [param for param in params if param.requires_grad]
    for param in trainable:
        param.requires_grad = False
    try:
        yield
    finally:
        for param in trainable:
            param.requires_grad = True


def _leave_out(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    inner = args[0] if args else kwargs["init_optimizer"]
    params = [param for group in inner.param_groups for param in group["params"]]
    empty = [param for param in params if param.requires_grad and not param.numel()]
    if empty and kwargs.get("round_robin_gradients"):
        _keep_in_turn(original, wrapper, *args, **kwargs)
        return
    with _frozen(empty):
        original(wrapper, *args, **kwargs)
    if empty:
        PATCH.acted()
        _LEFT_OUT.set(wrapper, empty)


def _keep_in_turn(original: Original, *args: Any, **kwargs: Any) -> None:
    """Leave nothing out: round robin would then place the other parameters differently from stock's checkpoints."""
    try:
        original(*args, **kwargs)
    except AssertionError as error:
        if "fragment" not in str(error):
            raise
        PATCH.acted()
        raise GradfixError(
            "ZeRO cannot place a parameter that has no elements while round_robin_gradients is on. Freeze that "
            "parameter, or turn the option off."
        ) from error


def _list_with_the_frozen(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """Save the left-out parameters as frozen ones, or `zero_to_fp32` would not find them."""
    with _frozen(_LEFT_OUT.get(engine.optimizer) or ()):
        return original(engine, *args, **kwargs)


PATCH = Patch(
    id="zero-empty-parameter",
    fault="ZeRO-1 and ZeRO-2 crash on a parameter that has no elements",
    affected="<0.19.6",
    configs=({"zero_stage": (1, 2)},),
    only_if="a trainable parameter has no elements",
    probe=_probe,
    handlers=(
        Handler(ZERO_INIT, _leave_out),
        Handler(seams.BF16_INIT, _leave_out),
        Handler(seams.LIST_FROZEN, _list_with_the_frozen),
    ),
)
_LEFT_OUT: Field[list[Param]] = Field(PATCH.id, lambda wrapper: [])
