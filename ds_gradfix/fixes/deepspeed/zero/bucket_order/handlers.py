"""Put each gradient in its optimizer's order."""

from __future__ import annotations

import functools
from typing import Any

from .....registry import Field, Original
from .....views.engine import Engine
from .....views.zero import Zero, replicas_of
from ...engine.lifetime import HANDSHAKE
from ..gradients import Send
from ..sums import SUMS
from . import PATCH
from .differences import Differences
from .order import BucketOrder


def _start(optimizer: Zero) -> BucketOrder:
    HANDSHAKE.confirm(optimizer.dp_process_group)
    order, sums = BucketOrder(optimizer), SUMS.of(optimizer)
    sums.on_lost_pass.append(order.forget_pass)
    sums.expect_last = order.expect_last
    return order


_ORDER = Field(PATCH.id, _start)
_DIFFERENCES = Field(PATCH.id, Differences)


def take_a_place(original: Original, engine: Engine) -> Any:
    _ORDER.of(engine.optimizer).note_output(engine.optimizer)
    return original(engine)


def waiting_for_turn(original: Send, optimizer: Zero) -> Send:
    return functools.partial(_ORDER.of(optimizer).receive, original)


def send_the_rest(original: Original, optimizer: Zero) -> Any:
    order = _ORDER.of(optimizer)
    if order.holds_unannounced(optimizer) and (optimizer.cpu_offload or replicas_of(optimizer) > 1):
        PATCH.changed_results("a gradient that the last micro-batch did not add to was lost", on_every_rank=False)
    sequence = tuple(order.arrived)
    order.finish(optimizer)
    _DIFFERENCES.of(optimizer).note_pass(optimizer, sequence)
    return original(optimizer)


def compare_after_step(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    _DIFFERENCES.of(optimizer).compare(optimizer)
    return result
