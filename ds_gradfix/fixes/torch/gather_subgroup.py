"""Let the differentiable all-gather run backward in a group whose ranks are not the job's first."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...registry import Handler, NotNeeded, Original, Patch
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.GATHER_BACKWARD.expect(uses=["get_rank"])
    operands = seams.GATHER_BACKWARD.operands()
    if "group" in operands[operands.index("get_rank") : operands.index("empty_like")]:
        raise NotNeeded("it already asks for the rank within the group")


def _within_the_group(original: Original, ctx: Any, *gradients: torch.Tensor) -> Any:
    """Stock takes ranks of the job for ranks of the group."""
    import torch
    import torch.distributed as dist
    from torch.distributed.nn.functional import all_reduce

    ranks = dist.get_process_group_ranks(ctx.group or dist.group.WORLD)
    if ranks == list(range(len(ranks))):
        return original(ctx, *gradients)
    PATCH.acted()
    return None, all_reduce(torch.stack(gradients), group=ctx.group)[dist.get_rank(ctx.group)].clone()


PATCH = Patch(
    id="torch-gather-subgroup",
    fault="torch.distributed.nn.functional.all_gather crashes backward in a subgroup, as for Ulysses' loss",
    affected=">=2.0,<2.3.0",
    only_if="the script gathers its loss over a group that is smaller than the job",
    probe=_probe,
    handlers=(Handler(seams.GATHER_BACKWARD, _within_the_group),),
)
