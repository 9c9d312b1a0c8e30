"""Order ZeRO-1/2's work on a bucket when its gradients come from several streams."""

from __future__ import annotations

from typing import Any

from ....registry import Field, Handler, Original, Patch
from ....views.zero import Zero
from ..zero.seams import FILL_BUCKET
from . import seams
from .overlap import has_streams, overlaps


class _Relay:
    """Each stream that touches the buckets waits for the one before it, so DeepSpeed may treat them as one."""

    def __init__(self, optimizer: Zero) -> None:
        from deepspeed.accelerator import get_accelerator

        self._current_stream = get_accelerator().current_stream
        self._last: Any = None

    def take_over(self) -> None:
        current = self._current_stream()
        if self._last is not None and current != self._last:
            current.wait_stream(self._last)
            PATCH.acted()
        self._last = current


def _probe() -> None:
    FILL_BUCKET.expect(uses=["copy_", "reduce_ipg_grads"])
    seams.REDUCE_BUCKETS.expect(uses=["average_tensor", "reduction_stream"])


def _may_race(optimizer: Zero) -> bool:
    """Without `overlap_comm`, ZeRO-1 reduces only after the pass."""
    return overlaps(optimizer) or (
        optimizer.partition_gradients and not optimizer.overlap_comm and has_streams(optimizer)
    )


def _in_relay(original: Original, optimizer: Zero) -> Original:
    take_over = _RELAY.of(optimizer).take_over

    def call(*args: Any, **kwargs: Any) -> Any:
        take_over()
        return original(*args, **kwargs)

    return call


PATCH = Patch(
    id="zero-overlap-hook-streams",
    fault="ZeRO-1/2 fills and reduces a bucket from several streams at once",
    affected=">=0.16.6",
    silent=True,
    configs=({"zero_stage": (1, 2)},),
    only_if="the job trains on GPUs, and part of the model runs on a second stream",
    probe=_probe,
    handlers=(
        Handler(FILL_BUCKET, _in_relay, concerns=_may_race, per_object=True),
        Handler(seams.REDUCE_BUCKETS, _in_relay, concerns=_may_race, per_object=True),
    ),
)
_RELAY = Field(PATCH.id, _Relay)
