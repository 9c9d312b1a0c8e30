"""Keep the memory of a gradient that is too large for a bucket until ZeRO-1/2's stream has reduced it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.zero import Zero
from ..experts.seams import ZERO_AVERAGE
from . import seams
from .overlap import overlaps

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    if "record_stream" in seams.REDUCE_BUCKETS.words():
        raise NotNeeded("a gradient that is reduced in place is recorded on the stream that reduces it")
    seams.REDUCE_BUCKETS.expect(uses=["extra_large_param_to_reduce", "average_tensor"])
    ZERO_AVERAGE.expect(starts_with=["self", "tensor"], uses=["reduction_stream"])


def _recording_the_stream(original: Original, optimizer: Zero, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.numel() > optimizer.reduce_bucket_size:  # anything smaller lies in a buffer that outlives the pass
        tensor.record_stream(optimizer.reduction_stream)
        PATCH.acted()
    return original(optimizer, tensor, *args, **kwargs)


PATCH = Patch(
    id="zero-overlap-large-gradient",
    fault="with overlap_comm, ZeRO-1/2 frees a gradient that is larger than a bucket while it is being reduced",
    affected="<0.20.2",
    silent=True,
    configs=({"zero_stage": (1, 2)},),
    only_if="the job trains on GPUs with overlap_comm, and a parameter is larger than reduce_bucket_size",
    probe=_probe,
    handlers=(Handler(ZERO_AVERAGE, _recording_the_stream, concerns=overlaps),),
)
