"""Give multi-token prediction a loss of zero, and not NaN, for a micro-batch in which it has no token to predict."""

from __future__ import annotations

from typing import Any

from ....peers.job import current_job
from ....registry import Field, Handler, Original, Patch
from .. import seams
from .late_report import LateReport
from .multi_token import expect_loss_without


def _count_at_least_one(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Not a clamp: a mask of weights may add up to less than one."""
    rolled, count = original(*args, **kwargs)
    is_empty = count == 0
    _REPORT.of(current_job()).note(is_empty)
    return rolled, count.masked_fill(is_empty, 1)


PATCH: Patch = Patch(
    id="megatron-mtp-no-tokens",
    fault="multi-token prediction turns every gradient into NaN when a micro-batch is fully masked",
    affected=">=0.12,<0.17.0",
    silent=True,
    requires=("megatron-no-tokens",),
    configs=({"multi_token": (True,), "per_token_loss": (False,)},),
    only_if="the loss mask of a micro-batch, or of one context-parallel rank's part, is all zeros",
    probe=lambda: expect_loss_without("clamp"),
    handlers=(Handler(seams.ROLL, _count_at_least_one),),
)
_REPORT = Field(PATCH.id, lambda job: LateReport(PATCH.acted))
