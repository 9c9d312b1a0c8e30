"""The ranks that judge a step together. What one rank sends and holds does not grow with their number."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import time
import zlib
from typing import Any, Iterator, NamedTuple, Sequence

import torch
import torch.distributed as dist

from ..peers.job import job_store
from ..views.layout import lowest_rank
from .ledger.doubts import as_failure
from .ledger.samples import floats

ROLL_CALL_SECONDS = 5.0
_EVERYONE = "everyone"
_PARTED = "the ranks came to different judgements, as they do if their settings differ"
_HEADER = 8  # bytes that give the length of a pooled value


class Abandoned(Exception):
    """The check cannot go on. All ranks raise it at the same point, with the same reason."""


class Pooled(NamedTuple):
    value: Any
    holders: int
    first_rank: int


class Checkers:
    """A collective that some rank does not join would hang the job. So the ranks first sign in, in the job's store.

    `terms` are what they must have in common, such as the check's options and its first step.
    """

    def __init__(self, group: dist.ProcessGroup | None, terms: str) -> None:
        self._group, self.size = group, dist.get_world_size(group)
        self.speaks = dist.get_rank() == lowest_rank(group)
        self._store = job_store()
        prefix = f"ds_gradfix/check/{lowest_rank(group)}+{self.size}/{terms}"
        self.key = f"{prefix}/{self._store.add(f'{prefix}/started by {dist.get_rank()}', 1)}"
        self._device = torch.device("cpu")
        self._have_met, self._pools = False, 0

    def sign_in(self, device: torch.device) -> None:
        self._device = device
        self._store.add(f"{self.key}/present", 1)

    def withdraw(self, reason: str) -> None:
        """Between two steps. The others give up at their next one."""
        self._store.compare_set(f"{self.key}/reason", "", reason)
        self._store.add(f"{self.key}/withdrawn", 1)
        self._decide(reason)

    def roll_call(self) -> None:
        """Before each judgement. Raises `Abandoned` unless all ranks will take part in it."""
        if self.size == 1:
            return
        # Once the device has finished this step's collectives, every rank has had time to sign in or to withdraw.
        torch.zeros(1, device=self._device).item()
        if self._have_met:
            if self._store.add(f"{self.key}/withdrawn", 0):
                raise Abandoned(self._reason())
            return
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while (present := self._store.add(f"{self.key}/present", 0)) < self.size:
            if time.monotonic() > deadline or self._store.add(f"{self.key}/decided", 0):
                break
            time.sleep(0.02)
        missing = f"only {present} of {self.size} ranks started the check at the same step and with the same options"
        if (decision := self._decide(_EVERYONE if present == self.size else missing)) != _EVERYONE:
            raise Abandoned(decision)
        self._have_met = True

    def is_first_to_speak(self) -> bool:
        """Picks the rank that says why the check gives up, since the lowest rank may not have started one."""
        return bool(self._store.add(f"{self.key}/spoken", 1) == 1)

    def _decide(self, proposal: str) -> str:
        """The first rank to decide does so for all."""
        decision: str = self._store.compare_set(f"{self.key}/decision", "", proposal).decode()
        self._store.add(f"{self.key}/decided", 1)
        return decision

    def _reason(self) -> str:
        return str(self._store.get(f"{self.key}/reason").decode())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around all code that calls `reduce` or `pool`. An error on one rank raises `Abandoned` on all.

        Each exchange opens with the same small collective, which a rank that has failed can join from here.
        """
        try:
            yield
        except Abandoned:
            raise
        except Exception as error:
            self._agree_to_go_on(as_failure(error))
        else:
            self._agree_to_go_on()

    def _agree_to_go_on(self, failure: str = "", elements: int = 0) -> None:
        """`elements` is the size of the exchange that this rank goes on to, and 0 if it goes on to none."""
        if self.size > 1:
            most = floats([bool(failure), elements, -elements], self._device)
            if failure:
                self._store.compare_set(f"{self.key}/reason", "", failure)
            dist.all_reduce(most, dist.ReduceOp.MAX, self._group)
            has_failed, largest, negated_least = most.tolist()
            failure = self._reason() if has_failed else _PARTED if largest != -negated_least else ""
        if failure:
            raise Abandoned(failure)

    def reduce(self, sums: Sequence[torch.Tensor] = (), maxima: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """One collective for the sums and one for the maxima. Gives doubles on the host."""
        kinds = ((dist.ReduceOp.SUM, sums), (dist.ReduceOp.MAX, maxima))
        flats = [(operation, torch.cat([each.flatten() for each in group])) for operation, group in kinds if group]
        self._all_reduce(flats)
        tensors = [*sums, *maxima]
        parts = torch.cat([flat for _, flat in flats]).cpu().double().split([each.numel() for each in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors)]

    def _all_reduce(self, flats: Sequence[tuple[Any, torch.Tensor]]) -> None:
        if self.size > 1:
            self._agree_to_go_on(elements=1 + sum(flat.numel() for _, flat in flats))
            works = [dist.all_reduce(flat, operation, self._group, async_op=True) for operation, flat in flats]
            for work in works:
                work.wait()

    def pool(self, values: Sequence[Any]) -> list[Pooled]:
        """All ranks' values, in the order of their first holders. One that many ranks have is sent once.

        Values are told apart by `repr`.
        """
        if self.size == 1:
            return [Pooled(value, 1, dist.get_rank()) for value in values]
        self._pools += 1
        key, digests = f"{self.key}/pool {self._pools}", [_digest(value) for value in values]
        parcels = {}  # by where they end in the buffer
        for digest, value in zip(digests, values):
            if self._store.add(f"{key}/{digest}", 1) == 1:
                packed = zlib.compress(pickle.dumps((digest, value)), 1)
                parcel = len(packed).to_bytes(_HEADER, "little") + packed
                parcels[self._store.add(f"{key}/length", len(parcel))] = parcel
        found = dict(_unpacked(self._put_together(parcels)))
        if not found:
            return []
        is_own = torch.tensor([each in digests for each in found], device="cpu").to(self._device)
        negated_rank = torch.where(is_own, -float(dist.get_rank()), -float("inf")).float()
        holders, negated_ranks = (each.tolist() for each in self.reduce([is_own.float()], [negated_rank]))
        pooled = [Pooled(value, int(n), int(-rank)) for value, n, rank in zip(found.values(), holders, negated_ranks)]
        return sorted(pooled, key=lambda each: each.first_rank)

    def _put_together(self, parcels: dict[int, bytes]) -> bytes:
        length = torch.tensor([max(parcels, default=0)], device="cpu").to(self._device)
        self._all_reduce([(dist.ReduceOp.MAX, length)])
        contents = bytearray(int(length))
        for end, parcel in parcels.items():
            contents[end - len(parcel) : end] = parcel
        if contents:
            on_host = torch.frombuffer(contents, dtype=torch.uint8)
            self._all_reduce([(dist.ReduceOp.SUM, on_device := on_host.to(self._device))])
            on_host.copy_(on_device)
        return bytes(contents)


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()


def _unpacked(contents: bytes) -> Iterator[tuple[str, Any]]:
    start = 0
    while start < len(contents):
        end = start + _HEADER + int.from_bytes(contents[start : start + _HEADER], "little")
        yield pickle.loads(zlib.decompress(contents[start + _HEADER : end]))
        start = end
