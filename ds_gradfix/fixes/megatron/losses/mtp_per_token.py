"""With a per-token loss, make up for the tokens that multi-token prediction loses by shifting the loss mask.

The loss is computed in the middle of a long function, which gets each shifted mask from `roll_tensor`. So the weights
go into those masks.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ....peers.job import current_job
from ....registry import Field, Handler, Original, Patch, Seam
from .. import seams
from .context import mean_over
from .late_report import LateReport
from .multi_token import expect_loss_without, place_of_the_loss

if TYPE_CHECKING:
    import torch


def _predicts_ahead(module: Any) -> bool:
    return bool(module.config.mtp_num_layers)


def _mark_the_mask(seam: Seam, original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    arguments = seam.by_name((module, *args), kwargs)
    mask, labels = arguments.get("loss_mask"), arguments.get("labels")
    if not module.config.calculate_per_token_loss or labels is None or not torch.is_grad_enabled():
        return original(module, *args, **kwargs)
    arguments["loss_mask"] = (torch.ones_like(labels) if mask is None else mask).to(torch.float32, copy=True)
    _IS_MASK.set(arguments["loss_mask"], True)
    return original(arguments.pop("self"), **arguments)


def _keep_the_total(original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    rolled, count = original(tensor, *args, **kwargs)
    if not _IS_MASK.get(tensor):
        return rolled, count
    group = seams.ROLL.by_name(args, kwargs, after=1).get("cp_group")
    before, left = mean_over(group, tensor.sum()), mean_over(group, rolled.sum())
    weight = (before / left).masked_fill(left == 0, 1)
    _REPORT.of(current_job()).note(weight != 1)
    rolled = rolled * weight
    _IS_MASK.set(rolled, True)
    return rolled, count * weight  # so that the logged mean stays as it is


PATCH: Patch = Patch(
    id="megatron-mtp-per-token",
    fault="with a per-token loss, multi-token prediction is under-weighted by the share of tokens that it shifts out",
    affected=">=0.12,<0.17.0",
    silent=True,
    changes_numbers="multi-token prediction's per-token loss grows by the share of tokens that it shifts out",
    configs=({"multi_token": (True,), "per_token_loss": (True,)},),
    only_if="the first token of some sequence counts in the loss, as in pre-training",
    protocol=1,
    probe=lambda: expect_loss_without("original_num_tokens"),
    handlers=(
        Handler(seams.ROLL, _keep_the_total),
        *(
            Handler(
                seam,
                partial(_mark_the_mask, seam),
                needed=partial(lambda each: each is place_of_the_loss(), seam),
                concerns=_predicts_ahead,
            )
            for seam in (seams.MULTI_TOKEN_BLOCK, seams.POSTPROCESS)
        ),
    ),
)
_IS_MASK = Field(PATCH.id, lambda tensor: False)
_REPORT = Field(PATCH.id, lambda job: LateReport(partial(PATCH.changed_results, on_every_rank=False)))
