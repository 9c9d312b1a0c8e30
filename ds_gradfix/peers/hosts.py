"""Small collectives between the ranks' hosts, for facts that the host must know without waiting for its GPU."""

from __future__ import annotations

import time
import weakref
from typing import Any, Callable, Iterable, Sequence

import torch
import torch.distributed as dist

from ..errors import PeerError
from . import tree
from .job import PerDefaultGroup, Ranks, job_timeout


def _line_of(values: Iterable[int]) -> bytes:
    return b" ".join(map(b"%d".__mod__, values))


def _least_of(lines: list[bytes]) -> bytes:
    return _line_of(map(min, zip(*[map(int, line.split()) for line in lines])))


class HostGroup:
    """Without a tree, its collectives run on the job's `group`, whose tensors live on `device`.

    So every rank must call them at the same place among that group's own collectives.
    """

    def __init__(self, group: Any, device: torch.device, sockets: tree.Tree | None = None) -> None:
        self._group, self._device, self._sockets = group, device, sockets
        self._size = dist.get_world_size(group)

    def least(self, values: Sequence[int]) -> list[int]:
        if self._sockets is not None:
            return list(map(int, self._combine(self._sockets, _line_of(values), _least_of).split()))
        if self._size == 1:
            return list(values)
        tensor = integers(values, self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._group)
        return tensor.tolist()

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """By rank in the group. Every rank gives equally many."""
        if self._sockets is not None:
            lines = self._combine(self._sockets, _line_of([dist.get_rank(self._group), *values]), b",".join)
            return [row[1:] for row in sorted(list(map(int, line.split())) for line in lines.split(b","))]
        if self._size == 1:
            return [list(values)]
        mine = integers(values, self._device)
        rows = [torch.empty_like(mine) for _ in range(self._size)]
        dist.all_gather(rows, mine, self._group)
        return torch.stack(rows).tolist()

    def _combine(self, sockets: tree.Tree, line: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        started = time.monotonic()

        def look() -> None:
            if time.monotonic() - started > job_timeout(self._group).total_seconds():
                raise TimeoutError("the timeout of the process group has passed")

        try:
            return sockets.combine(line, merge, look)
        except BaseException as error:
            sockets.close()  # half an exchange would garble the next
            if isinstance(error, OSError):
                raise PeerError(
                    f"rank {dist.get_rank()} has waited {time.monotonic() - started:.0f} s for the other ranks' hosts: "
                    f"{error}. Check that every rank is alive, and calls backward and step as often as the others."
                ) from None
            raise


def integers(values: Sequence[int], device: Any) -> torch.Tensor:
    """Like `torch.tensor(values, device=device)`, but does not wait for the device."""
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


_trees: PerDefaultGroup[dict[tuple[str, Ranks], tree.Tree | None]] = PerDefaultGroup(dict)


def host_group(subject: str, group: Any, device: torch.device) -> HostGroup:
    """The first call for a subject and these ranks connects them, for the life of the job: all must make it together.

    `device` is where the tensors of `group` live.
    """
    ranks, trees = tuple(dist.get_process_group_ranks(group or dist.group.WORLD)), _trees()
    if len(ranks) > 1 and (subject, ranks) not in trees:
        sockets = trees[subject, ranks] = tree.connect(subject, ranks)[0]
        if sockets is not None:
            weakref.finalize(dist.group.WORLD, sockets.close)
    return HostGroup(group, device, trees.get((subject, ranks)))
