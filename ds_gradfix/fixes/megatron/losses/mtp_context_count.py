"""Under context parallelism, give multi-token prediction the counts of the whole sequence.

The loss is computed in the middle of a long function, which gets each shifted mask and its count from `roll_tensor`.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ....peers.job import current_job
from ....registry import Field, Handler, NotNeeded, Original, Patch
from .. import seams
from ..features import expect_module
from .context import mean_over
from .late_report import LateReport
from .multi_token import SHARED_LOSS

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    expect_module("transformer.multi_token_prediction")
    if SHARED_LOSS.exists() and "token_counts" in SHARED_LOSS.words():
        raise NotNeeded("the ranks' counts are added up")
    seams.ROLL.expect(starts_with=["tensor"], takes=["cp_group"], uses=["sum"])


def _counts_before_shifting() -> bool:
    return SHARED_LOSS.exists() and "original_num_tokens" in SHARED_LOSS.words()


def _has_parts(module: Any) -> bool:
    return bool(module.config.mtp_num_layers) and module.config.context_parallel_size > 1


def _even_out_the_mask(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A per-token loss is also weighed by the mask's own sum. Pass one that has the mean of the ranks' sums."""
    import torch

    arguments = seams.POSTPROCESS.by_name((module, *args), kwargs)
    mask = arguments.get("loss_mask")
    if mask is None or not (module.config.calculate_per_token_loss and module.post_process):
        return original(module, *args, **kwargs)
    arguments["loss_mask"] = even = torch.zeros(mask.shape, device=mask.device)
    even.view(-1)[0] = mean_over(module.cp_group, mask.sum())
    _STANDS_FOR.set(even, mask)
    return original(arguments.pop("self"), **arguments)


def _count_all_parts(original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    mask = _STANDS_FOR.get(tensor)
    rolled, count = original(tensor if mask is None else mask, *args, **kwargs)
    group = seams.ROLL.by_name(args, kwargs, after=1).get("cp_group")
    if group is None or group.size() == 1 or count is None or rolled.requires_grad:
        return rolled, count
    mean = mean_over(group, count)
    _REPORT.of(current_job()).note((mean != count) & (rolled <= 1).all())  # of a mask, and not of ids
    return rolled, mean


PATCH: Patch = Patch(
    id="megatron-mtp-context-count",
    fault="under context parallelism, multi-token prediction weighs each rank's tokens by that rank's counts",
    affected=">=0.14,<0.21",
    silent=True,
    changes_numbers="under context parallelism, multi-token prediction counts the tokens of the whole sequence",
    configs=({"context_parallel": (True,), "multi_token": (True,)},),
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.ROLL, _count_all_parts),
        Handler(seams.POSTPROCESS, _even_out_the_mask, needed=_counts_before_shifting, concerns=_has_parts),
    ),
)
_STANDS_FOR: Field[Any] = Field(PATCH.id, lambda tensor: None)
_REPORT = Field(PATCH.id, lambda job: LateReport(partial(PATCH.changed_results, on_every_rank=False)))
