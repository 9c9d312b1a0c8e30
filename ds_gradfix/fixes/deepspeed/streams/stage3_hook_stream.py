"""Make ZeRO-3 wait for the stream that computed a gradient, and not only for the default one."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.stage3 import Stage3
from . import seams
from .overlap import has_streams


def _probe() -> None:
    seams.STAGE3_FILL_BUCKET.expect(uses=["reduce_and_partition_stream", "wait_stream"])
    if "default_stream" not in seams.STAGE3_FILL_BUCKET.words():
        seams.STAGE3_FILL_BUCKET.expect(uses=["current_stream"])
        raise NotNeeded("the reduction waits for the gradient's own stream")


def _waiting_for_its_stream(original: Original, optimizer: Stage3) -> Original:
    from deepspeed.accelerator import get_accelerator

    current_stream, default = get_accelerator().current_stream, get_accelerator().default_stream()
    reducing = optimizer.reduce_and_partition_stream

    def fill(*args: Any, **kwargs: Any) -> Any:
        if (current := current_stream()) != default:
            reducing.wait_stream(current)
            PATCH.acted()
        return original(*args, **kwargs)

    return fill


PATCH = Patch(
    id="zero-stage3-hook-stream",
    fault="ZeRO-3 reads a gradient before the stream that computes it has finished",
    affected=">=0.16.3,<0.18.8",
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="the job trains on GPUs, and the model runs on a stream other than the default",
    probe=_probe,
    handlers=(Handler(seams.STAGE3_FILL_BUCKET, _waiting_for_its_stream, concerns=has_streams, per_object=True),),
)
