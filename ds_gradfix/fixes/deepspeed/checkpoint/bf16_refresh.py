"""Refresh each group of `BF16_Optimizer`'s fp32 copy from the partition that this rank has of that group."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from . import seams


def _probe() -> None:
    seams.REFRESH_BF16.expect(uses=["bf16_partitioned_groups", "fp32_groups_flat_partition", "real_dp_process_group"])
    if "bf16_groups" not in seams.REFRESH_BF16.words():
        raise NotNeeded("it goes over the groups once")


def _refresh_once(original: Original, optimizer: Any) -> None:
    import torch.distributed as dist

    ranks = list(map(dist.get_rank, optimizer.real_dp_process_group))
    if len(set(ranks)) > 1:
        PATCH.changed_results(on_every_rank=False)
    for master, partitions, rank in zip(optimizer.fp32_groups_flat_partition, optimizer.bf16_partitioned_groups, ranks):
        master.data.copy_(partitions[rank].data)


PATCH = Patch(
    id="engine-bf16-expert-refresh",
    fault="bf16 with experts crashes, or takes another rank's weights, when it loads weights alone",
    affected="<0.16.4",
    silent=True,
    changes_numbers="with bf16 and experts, each rank's fp32 copy is refreshed from its own part of the weights",
    configs=({"precision": ("bf16",), "zero_stage": (0,)}, {"precision": ("bf16",), "fp32_sums": (True,)}),
    only_if="the model has experts on several ranks, and the script loads a checkpoint without its optimizer state",
    probe=_probe,
    handlers=(Handler(seams.REFRESH_BF16, _refresh_once),),
)
