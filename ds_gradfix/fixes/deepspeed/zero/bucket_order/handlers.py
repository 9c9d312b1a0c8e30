"""Put each gradient in its optimizer's order."""

from __future__ import annotations

import functools
from typing import Any

from .....registry import Field, Original
from .....views.engine import Engine
from .....views.zero import Zero
from ...engine.lifetime import HANDSHAKE
from ..gradients import Send
from ..sums import SUMS
from . import PATCH
from .order import BucketOrder


def _start(optimizer: Zero) -> BucketOrder:
    HANDSHAKE.confirm(optimizer.dp_process_group)
    order, sums = BucketOrder(optimizer), SUMS.of(optimizer)
    sums.on_lost_pass.append(order.forget_pass)
    sums.expect_last = order.expect_last
    return order


_ORDER = Field(PATCH.id, _start)


def take_a_place(original: Original, engine: Engine) -> Any:
    _ORDER.of(engine.optimizer).note_output(engine.optimizer)
    return original(engine)


def waiting_for_turn(original: Send, optimizer: Zero) -> Send:
    return functools.partial(_ORDER.of(optimizer).receive, original)


def send_the_rest(original: Original, optimizer: Zero) -> Any:
    _ORDER.of(optimizer).finish(optimizer)
    return original(optimizer)


def compare_after_step(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    _ORDER.of(optimizer).after_step(optimizer)
    return result
