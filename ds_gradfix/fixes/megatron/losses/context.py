"""Count tokens over the ranks that share a sequence."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..peers import await_peers

if TYPE_CHECKING:
    import torch


def mean_over(group: Any, count: torch.Tensor) -> torch.Tensor:
    """Exactly `count`, as a float, if all ranks have the same. The host does not wait."""
    import torch.distributed as dist

    if group is None or group.size() == 1:
        return count
    await_peers(group)
    total = count.detach().double().clone()
    dist.all_reduce(total, group=group)
    return (total / group.size()).float()
