"""A collective is linear, so the tangents go through the same one as their tensors."""

from __future__ import annotations

import collections
import time
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from ...peers.job import job_store
from ...views.layout import lowest_rank
from ..ledger.doubts import Failure
from .books import Call, Role
from .boxes import reals_in
from .callers import models_line
from .crossings import watch_hidden_write
from .table import HIDDEN, are_followed, origins_of
from .tangents import TangentOrigin, is_dense
from .torch_internals import base_of
from .trace import Trace

# The methods of a process group. Each writes its first argument, and those in place also read it.
IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
INTO_OTHERS = (
    *("allgather", "_allgather_base", "all_gather_single", "gather", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "alltoall", "alltoall_base"),
    "all_to_all_single",
)
NOT_FOLLOWED = (
    *("send", "recv", "recv_anysource", "allgather_coalesced", "allgather_into_tensor_coalesced"),
    *("all_gather_single_coalesced", "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
)
_PICKING = (dist.ReduceOp.MAX, dist.ReduceOp.MIN)
MEETING_SECONDS = 5.0  # from the end of the real collective, which the other ranks have entered by then
_MOST_MISSED_MEETINGS = 3
_HAS_SLOPE, _IS_HIDDEN = 1 << 20, 1 << 40  # a rank's answers, which the store adds up beside their number


class Collectives:
    """A collective that one rank leaves out would hang the job. So the ranks agree in the job's store, under `key`."""

    def __init__(self, trace: Trace, key: str) -> None:
        self._trace, self._key, self._store = trace, key, job_store()
        self._numbers: collections.Counter[str] = collections.Counter()
        self._missed_meetings = 0

    def withdraw(self) -> None:
        self._store.compare_set(f"{self._key}/reason", "", self._trace.failure)
        self._store.add(f"{self._key}/withdrawn", 1)

    def run(self, method: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        trace.collectives += 1
        line = models_line()
        if trace.failure or not line:
            return original(group, *args, **kwargs)
        trace.models_collectives += 1
        is_followed = trace.is_following() and (torch.is_grad_enabled() or trace.table.inside is not None)
        exchange = None
        with trace.aside:
            name = f"{self._key}/{lowest_rank(group)} {group.group_name} {method}"
            self._numbers[name] += 1
            key = f"{name} {self._numbers[name]}"
            exchange = self._prepare(method, line, args or tuple(kwargs.values()), is_followed)
            if exchange is not None and group.size() > 1:
                self._store.add(key, exchange.answer)
        work = trace.unfollowed(original, group, *args, **kwargs)
        if exchange is not None and not trace.failure:
            _wait_for(work)
            with trace.aside:
                if (answers := self._meet(key, group.size(), exchange)) is not None:
                    exchange.finish(lambda *others: _wait_for(original(group, *others, **kwargs)), answers)
        return work

    def _prepare(self, method: str, line: str, args: Sequence[Any], is_followed: bool) -> _Exchange | None:
        table, tensors = self._trace.table, reals_in(args)
        if not is_followed:
            for written in (each for each in reals_in(args[0]) if not each.requires_grad):
                table.forget(written)
        elif method not in NOT_FOLLOWED:
            return _Exchange(self._trace, method, line, args) if tensors and all(map(is_dense, tensors)) else None
        elif table.inside is not None:
            table.inside.is_opaque = True
        elif any(table.find(each) for each in tensors):
            self._trace.books.gaps.add(f"the {method} at {line}")
        return None

    def _meet(self, key: str, size: int, exchange: _Exchange) -> int | None:
        """The sum of all ranks' answers, if all have given one."""
        if size == 1:
            return exchange.answer
        for tensor in exchange.written[:1]:  # the host has yet to wait for the device
            torch.zeros(1, device=tensor.device).item()
        store, deadline = self._store, time.monotonic() + MEETING_SECONDS
        while (answers := store.add(key, 0)) % _HAS_SLOPE < size:
            if time.monotonic() > deadline or store.add(f"{self._key}/withdrawn", 0):
                break
            time.sleep(0.001)
        # The first rank to decide does so for all.
        answers = int(store.compare_set(f"{key} decided", "", str(answers)))
        if answers % _HAS_SLOPE == size:
            return answers
        if store.add(f"{self._key}/withdrawn", 0):
            raise Failure(store.get(f"{self._key}/reason").decode())
        self._missed_meetings += 1
        if answers >= _HAS_SLOPE or self._missed_meetings >= _MOST_MISSED_MEETINGS:
            raise Failure(f"not all ranks follow {exchange.origin.name}")
        return None


def _wait_for(work: Any) -> None:
    if work is not None:
        work.wait()


class _Exchange:
    """Has all its memory before the ranks meet, so that none can fail between the meeting and the collective."""

    def __init__(self, trace: Trace, method: str, line: str, args: Sequence[Any]) -> None:
        self._trace, self._args, self.origin = trace, args, TangentOrigin(True, f"the collective at {line}")
        self.written = reals_in(args[0])
        read = self.written if method in IN_PLACE else reals_in(args[1:])
        trace.headroom.ask_for(sum(each.numel() for each in reals_in(args)))
        found = {id(each): trace.table.find(each) for each in read}
        self._tangents = {id(each): _zeros_for(each) for each in reals_in(args)}
        has_slope = False
        for tensor in read:
            if (tangent := found[id(tensor)]) is not None:
                trace.table.check_seal(tensor, tangent)
                if (values := tangent.read(tensor).values()) is not None:
                    self._tangents[id(tensor)].copy_(values)
                    has_slope = True
        self._origins = origins_of(found.values())
        self.answer = 1 + has_slope * _HAS_SLOPE + (not are_followed(self._origins)) * _IS_HIDDEN
        operation = getattr(args[-1], "reduceOp", args[-1] if isinstance(args[-1], dist.ReduceOp) else None)
        picks_one = method == "allreduce" and operation is not None and operation in _PICKING
        self._offers = [each.clone() for each in read] if picks_one else []
        if operation is not None and operation == dist.ReduceOp.PRODUCT:
            self.answer += _IS_HIDDEN

    def finish(self, collective: Callable[..., None], answers: int) -> None:
        trace, has_slope = self._trace, answers % _IS_HIDDEN >= _HAS_SLOPE
        for tensor, offer in zip(self.written, self._offers):  # a maximum has the tangent of the rank that won
            self._tangents[id(tensor)].mul_(offer.eq_(tensor))
        if has_slope:
            arguments = self._args[:1] if self._offers else self._args
            collective(*(self._with_tangents(each) for each in arguments))
        origins = self._origins | {self.origin} if has_slope else self._origins
        origins |= {HIDDEN} if answers >= _IS_HIDDEN else set()
        for tensor in self.written if has_slope or trace.table.inside is not None else ():
            base = base_of(tensor)
            old = trace.table.find(base) if base.grad_fn is not None and trace.table.inside is None else None
            before = old and old.hold(base)
            trace.table.put(tensor, self._tangents[id(tensor)] if has_slope else None, origins)
            if before and (new := trace.table.find(base)):
                watch_hidden_write(trace, Call(self.origin.name, Role.JOINT), base, before, new.hold(base))
        trace.books.operations += has_slope and trace.table.inside is None

    def _with_tangents(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._with_tangents, value))
        return self._tangents.get(id(value), value)


def _zeros_for(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
