"""Look up ZeRO-1/2's buckets by the dtype in which they are sent, and not by the parameter's."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.parameter import Param
from ....views.zero import AnyZero, Zero
from ..zero.seams import FILL_BUCKET
from . import seams


def _probe() -> None:
    FILL_BUCKET.expect(starts_with=["self", "param"], uses=["extra_large_param_to_reduce", "get_param_comm_dtype"])
    if "dtype" not in FILL_BUCKET.words():
        raise NotNeeded("the parameter's own dtype is not used as a key")


def _sends_another_dtype(optimizer: AnyZero) -> bool:
    return set(optimizer.ipg_buckets) != {optimizer.dtype}


def _report_any(original: Original, optimizer: AnyZero, tag: str, param_elems: int, dtype: Any = None) -> None:
    if dtype is not None and dtype not in optimizer.ipg_buckets:
        PATCH.acted()
        dtype = None
    original(optimizer, tag, param_elems, dtype)


def _file_large_one(original: Original, optimizer: Zero, param: Param, *args: Any) -> Any:
    result = original(optimizer, param, *args)
    waiting = optimizer.extra_large_param_to_reduce
    if waiting.get(param.dtype) is param and (sent_as := optimizer.get_param_comm_dtype(param)) != param.dtype:
        waiting[sent_as] = waiting.pop(param.dtype)
        PATCH.acted()
    return result


PATCH = Patch(
    id="zero-autocast-buckets",
    fault="ZeRO-1/2 crashes on a full bucket or a large parameter if gradients are sent in another dtype than theirs",
    affected=">=0.17.2,<0.18.2",
    configs=({"zero_stage": (1, 2)},),
    only_if="torch_autocast or communication_data_type sets another dtype, and the gradients exceed reduce_bucket_size",
    probe=_probe,
    handlers=(
        Handler(FILL_BUCKET, _file_large_one, concerns=_sends_another_dtype),
        Handler(seams.REPORT_BUCKETS, _report_any, concerns=_sends_another_dtype),
    ),
)
