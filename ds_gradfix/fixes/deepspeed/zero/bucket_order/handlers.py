"""Put each gradient in its optimizer's order."""

from __future__ import annotations

import functools
from typing import AbstractSet, Any, cast

from .....registry import Field, Original
from .....views.engine import Engine
from .....views.zero import Zero
from ...engine.lifetime import HANDSHAKE
from ..gradients import Send
from . import PATCH
from .order import BucketOrder


def _start(optimizer: Zero) -> BucketOrder:
    HANDSHAKE.confirm(optimizer.dp_process_group)
    return BucketOrder(optimizer)


_ORDER = Field(PATCH.id, _start)


def take_a_place(engine: Engine) -> None:
    optimizer = cast(Zero, engine.optimizer)
    _ORDER.of(optimizer).note_output(optimizer)


def forget_pass(engine: Engine) -> None:
    if order := _ORDER.get(engine.optimizer):
        order.forget_pass()


def expect_last(optimizer: Zero, numbers: AbstractSet[int]) -> None:
    _ORDER.of(optimizer).expect_last(numbers)


def waiting_for_turn(original: Send, optimizer: Zero) -> Send:
    return functools.partial(_ORDER.of(optimizer).receive, original)


def send_the_rest(original: Original, optimizer: Zero) -> Any:
    _ORDER.of(optimizer).finish(optimizer)
    return original(optimizer)


def compare_after_step(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    _ORDER.of(optimizer).after_step(optimizer)
    return result
