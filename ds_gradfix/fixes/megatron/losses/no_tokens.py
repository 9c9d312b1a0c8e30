"""Give a fully masked micro-batch a loss of zero, and not NaN."""

from __future__ import annotations

from typing import Any, Sequence

from ....peers.job import current_job
from ....registry import Field, NotNeeded, Original, Patch, Seam
from .forward import around_loss_step, changing_the_loss, loss_step
from .late_report import LateReport


def _probe() -> None:
    words = loss_step().words()
    if "num_tokens" not in words or "clamp" in words:
        raise NotNeeded("the schedule never divides by a count of zero")
    loss_step().expect(takes=["config", "collect_non_loss_data"], uses=["calculate_per_token_loss"])


def _count_at_least_one(results: Sequence[Any]) -> Sequence[Any]:
    import torch

    if len(results) != 3 or not torch.is_tensor(results[1]):
        return results
    loss, count, report = results
    is_empty = count == 0
    _REPORT.of(current_job()).note(is_empty)
    return loss, count.masked_fill(is_empty, 1), report


def _guard_the_division(seam: Seam, original: Original, *args: Any, **kwargs: Any) -> Any:
    if seam.by_name(args, kwargs)["config"].calculate_per_token_loss:  # the step then divides only by the total count
        return original(*args, **kwargs)
    return changing_the_loss(seam, _count_at_least_one, original)(*args, **kwargs)


PATCH: Patch = Patch(
    id="megatron-no-tokens",
    fault="a fully masked micro-batch turns every gradient into NaN",
    affected="<0.15.0",
    silent=True,
    configs=({"per_token_loss": (False,)},),
    only_if="the loss mask of a micro-batch, or of one context-parallel rank's part, is all zeros",
    probe=_probe,
    handlers=around_loss_step(_guard_the_division),
)
_REPORT = Field(PATCH.id, lambda job: LateReport(PATCH.acted))
