"""The ranks that judge a step together."""

from __future__ import annotations

import time
from typing import Any, Sequence, TypeVar

import torch
import torch.distributed as dist

from ..peers.job import job_store
from ..views.layout import lowest_rank

T = TypeVar("T")
ROLL_CALL_SECONDS = 5.0
_EVERYONE = "everyone"


class Checkers:
    """A collective that some rank does not join would hang the job. So the ranks first sign in, in the job's store.

    `terms` are what they must have in common, such as the check's options and its first step.
    """

    def __init__(self, group: dist.ProcessGroup | None, terms: str) -> None:
        self._group, self.size = group, dist.get_world_size(group)
        self.speaks = dist.get_rank() == lowest_rank(group)
        self._store = job_store()
        prefix = f"ds_gradfix/check/{lowest_rank(group)}+{self.size}/{terms}"
        self._key = f"{prefix}/{self._store.add(f'{prefix}/started by {dist.get_rank()}', 1)}"

    def sign_in(self) -> None:
        self._store.add(f"{self._key}/present", 1)

    def withdraw(self, reason: str) -> None:
        self._decide(reason)

    def roll_call(self, device: torch.device) -> str:
        """Why the checkers cannot work, or nothing. The first rank to decide does so for all."""
        if self.size == 1:
            return ""
        # Once the device has finished this step's collectives, every rank that checks has had time to sign in.
        torch.zeros(1, device=device).item()
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while (present := self._store.add(f"{self._key}/present", 0)) < self.size:
            if time.monotonic() > deadline or self._store.add(f"{self._key}/decided", 0):
                break
            time.sleep(0.02)
        missing = f"only {present} of {self.size} ranks started the check at the same step and with the same options"
        decision = self._decide(_EVERYONE if present == self.size else missing)
        return "" if decision == _EVERYONE else decision

    def is_first_to_speak(self) -> bool:
        """Picks the rank that says why the check gives up, since the lowest rank may not have started one."""
        return bool(self._store.add(f"{self._key}/spoken", 1) == 1)

    def _decide(self, proposal: str) -> str:
        decision: str = self._store.compare_set(f"{self._key}/decision", "", proposal).decode()
        self._store.add(f"{self._key}/decided", 1)
        return decision

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def reduce(self, sums: Sequence[torch.Tensor] = (), maxima: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """One collective for the sums, one for the maxima, and one wait for the device. Gives doubles on the host."""
        flats, works = [], []
        for operation, group in ((dist.ReduceOp.SUM, sums), (dist.ReduceOp.MAX, maxima)):
            if group:
                flats.append(torch.cat([tensor.flatten() for tensor in group]))
                if self.size > 1:
                    works.append(dist.all_reduce(flats[-1], operation, self._group, async_op=True))
        for work in works:
            work.wait()
        tensors = [*sums, *maxima]
        parts = torch.cat(flats).cpu().double().split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors)]
