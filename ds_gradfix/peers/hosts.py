"""Small collectives between the ranks' hosts, for facts that the host must know without waiting for its GPU."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions

from . import gloo
from .job import PerDefaultGroup, Ranks, job_timeout


class HostGroup:
    """Where gloo cannot connect, and on the CPU, its collectives run on the job's `group`.

    So every rank must call them at the same place among that group's own collectives.
    """

    def __init__(self, group: Any, device: torch.device, connection: gloo.Connection | None) -> None:
        self._group, self._size = group, dist.get_world_size(group)
        self._connection = connection  # whose groups close with it
        self._private = connection.groups if connection else []
        self._device = torch.device("cpu") if self._private else device
        self.waits_for_device = self._size > 1 and self._device.type != "cpu"

    def least(self, values: Sequence[int]) -> list[int]:
        if self._size == 1:
            return list(values)
        tensor = integers(values, self._device)
        if self._private:
            options = self._timed(AllreduceOptions())
            options.reduceOp = dist.ReduceOp.MIN
            self._private[0].allreduce([tensor], options).wait()
        else:
            dist.all_reduce(tensor, dist.ReduceOp.MIN, self._group)
        return tensor.tolist()

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """By rank in the group. Every rank gives equally many."""
        if self._size == 1:
            return [list(values)]
        mine = integers(values, self._device)
        rows = [torch.empty_like(mine) for _ in range(self._size)]
        if self._private:
            self._private[0].allgather([rows], [mine], self._timed(AllgatherOptions())).wait()
        else:
            dist.all_gather(rows, mine, self._group)
        return torch.stack(rows).tolist()

    def _timed(self, options: Any) -> Any:
        options.timeout = job_timeout(self._group)  # a script may have changed it
        return options


def integers(values: Sequence[int], device: Any) -> torch.Tensor:
    """Without the wait for the device that `torch.tensor(values, device=device)` holds."""
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


_connections: PerDefaultGroup[dict[tuple[str, Ranks], gloo.Connection]] = PerDefaultGroup(dict)


def host_group(subject: str, group: Any, device: torch.device) -> HostGroup:
    """The first call for a subject and these ranks connects them, for the life of the job: all must make it together.

    `device` is where the tensors of `group` live.
    """
    if device.type == "cpu" or dist.get_world_size(group) == 1:
        return HostGroup(group, device, None)
    ranks, connections = tuple(dist.get_process_group_ranks(group or dist.group.WORLD)), _connections()
    if (subject, ranks) not in connections:
        connections[subject, ranks] = gloo.connect(subject, ranks, group=group)
    return HostGroup(group, device, connections[subject, ranks])
