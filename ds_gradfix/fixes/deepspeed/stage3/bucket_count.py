"""Start ZeRO-3's bucket from its beginning after each reduction."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.stage3 import Stage3
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.REDUCE.expect(starts_with=["self", "communication_data_type"], uses=["ipg_buckets", "partition_grads"])
    operands = seams.REDUCE.operands()
    if "elements" in operands[operands.index("partition_grads") :]:
        raise NotNeeded("the bucket's count is reset after the reduction")


def _then_reset(
    original: Original, optimizer: Stage3, communication_data_type: torch.dtype, *args: Any, **kwargs: Any
) -> None:
    bucket = optimizer.ipg_buckets[communication_data_type]
    original(optimizer, communication_data_type, *args, **kwargs)
    if 0 < bucket.elements < optimizer.reduce_bucket_size:  # there was room for the next gradient behind these
        PATCH.changed_results()
    bucket.elements = 0


PATCH = Patch(
    id="zero-stage3-bucket-count",
    fault="ZeRO-3 without reduce_scatter reduces the first gradients of the job again until its bucket is full",
    affected=">=0.17.2,<0.17.3",
    silent=True,
    changes_numbers="with ZeRO-3 and no reduce_scatter, each reduction reads the gradients that were just stored",
    configs=({"zero_stage": (3,), "reduce_scatter": (False,), "contiguous_gradients": (True,)},),
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(
            seams.REDUCE,
            _then_reset,
            concerns=lambda optimizer: optimizer.contiguous_gradients and not optimizer.reduce_scatter,
        ),
    ),
)
