"""Make ZeRO-1/2 fill one buffer while the other is reduced, and not the same one."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.zero import Zero, buckets_of
from ..zero.seams import FILL_BUCKET
from . import seams
from .overlap import overlaps

_CLEAR = Target("deepspeed.runtime.zero.stage_1_and_2:IPGBucket.clear")


def _probe() -> None:
    if "index" not in _CLEAR.words():
        raise NotNeeded("clearing a bucket leaves its choice of buffer alone")
    if "wait_stream" in FILL_BUCKET.words():
        raise NotNeeded("a bucket is filled only once its reduction has finished")
    FILL_BUCKET.expect(uses=["index", "reduce_ipg_grads"])
    seams.REDUCE_BUCKETS.expect(uses=["ipg_buckets", "reduction_stream", "clear"])


def _keeping_the_index(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.accelerator import get_accelerator

    buckets = buckets_of(optimizer)
    index = buckets[0].index if buckets else 0
    result = original(optimizer, *args, **kwargs)
    if len(buckets) > 1:  # every bucket has been sent, but the caller switches buffers in only one
        get_accelerator().current_stream().wait_stream(optimizer.reduction_stream)
        PATCH.acted()
    elif index:
        buckets[0].index = index
        PATCH.acted()
    return result


PATCH = Patch(
    id="zero-overlap-double-buffer",
    fault="with overlap_comm, ZeRO-1/2 writes gradients into the buffer that is being reduced",
    affected=">=0.17.2,<0.17.5",
    silent=True,
    configs=({"zero_stage": (1, 2)},),
    only_if="the job trains on GPUs with overlap_comm, and its gradients fill more than two buckets",
    probe=_probe,
    handlers=(Handler(seams.REDUCE_BUCKETS, _keeping_the_index, concerns=overlaps),),
)
