"""Make the ranks of ZeRO-1 agree on an overflow."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.zero import Zero, replicas_of
from . import seams


def _probe() -> None:
    seams.ZERO_HAS_OVERFLOW.expect(starts_with=["self", "partition_gradients"], uses=["dp_process_group"])
    if "partition_gradients" not in seams.ZERO_HAS_OVERFLOW.operands():
        raise NotNeeded("has_overflow asks the other ranks at every stage")


def _ask_all_ranks(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> bool:
    overflow = original(optimizer, True)
    if overflow:
        PATCH.acted()
    return overflow


PATCH = Patch(
    id="zero-stage1-overflow",
    fault="ZeRO-1 ranks each test their own partition for overflow, so some skip a step that the others take",
    affected=">=0.17.1,<0.18.0",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (1,)},),
    only_if="there are several ranks, and an overflow misses the partition of one",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(
            seams.ZERO_HAS_OVERFLOW,
            _ask_all_ranks,
            concerns=lambda optimizer: not optimizer.partition_gradients and replicas_of(optimizer) > 1,
        ),
    ),
)
