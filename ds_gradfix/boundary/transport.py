"""Move bytes between neighbouring ranks: frames over gloo, device tensors over the job's own backend."""

from __future__ import annotations

import contextlib
import datetime
import time
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import torch
import torch.distributed as dist

from ..errors import PeerError
from ..peers import gloo
from ..peers.job import job_timeout


class Transfer(NamedTuple):
    outgoing: bool
    peer: int
    tensor: torch.Tensor


class Transport(Protocol):
    device: Any

    def is_on_host(self, tensor: torch.Tensor) -> bool: ...

    def send_frame(self, peer: int, frame: torch.Tensor) -> Any: ...

    def receive_frame(self, peer: int, frame: torch.Tensor) -> Any: ...

    def move(self, transfers: Sequence[Transfer], together: bool) -> None:
        """Carry out device transfers: one after another, or `together` as one group."""


_LINGER_SECONDS = 0.2
_NO_FAILURE = "?"


class _Watched:
    def __init__(self, work: Any, timeout: datetime.timedelta, explain: Callable[[Exception], PeerError]) -> None:
        self._work, self._timeout, self._explain = work, timeout, explain

    def wait(self) -> None:
        try:
            self._work.wait(self._timeout)
        except RuntimeError as error:
            raise self._explain(error) from error


class DistributedTransport:
    """Every rank of `pipeline` (ranks in stage order) must create this at the same point.

    Frames use one gloo group for each direction. Between two ranks a group then holds only sends or only receives,
    so a receive that is posted early cannot get ahead of a send. Device tensors are moved only when the schedule says
    so, on the default group, in the order that the framework itself uses.

    If gloo cannot connect the stages, `carries_frames` is false on all of them, and only `move` works.
    """

    def __init__(self, patch_id: str, pipeline: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._rank = dist.get_rank()
        self._stages = {rank: stage for stage, rank in enumerate(pipeline)}
        self._stage = self._stages[self._rank]
        self._used_at, self._has_reported, self._timeout = 0.0, False, job_timeout()
        self._connection = gloo.connect(patch_id, pipeline, 2) if len(pipeline) > 1 else gloo.Connection(None, [])
        self._store, self._groups = self._connection.store, self._connection.groups  # onward and back
        self.carries_frames = bool(self._groups)

    def close(self) -> None:
        # gloo resets its sockets, which drops what the kernel has not yet sent of the last frame.
        time.sleep(max(0.0, self._used_at + _LINGER_SECONDS - time.monotonic()))
        self._connection.close()

    def begin_schedule(self) -> None:
        self._timeout = job_timeout()  # a script may have changed it
        if self._has_reported:
            self.report(_NO_FAILURE)

    def end_schedule(self) -> None:
        self._used_at = time.monotonic() if self._groups else 0.0

    def report(self, reason: str) -> None:
        """Leave a reason for the neighbours to quote, should they lose this rank."""
        self._has_reported = reason != _NO_FAILURE
        with contextlib.suppress(RuntimeError):
            self._store.set(f"failed/{self._rank}", reason)

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cpu)

    def send_frame(self, peer: int, frame: torch.Tensor) -> Any:
        return self._post(self._groups[self._stages[peer] < self._stage].send, frame, peer)

    def receive_frame(self, peer: int, frame: torch.Tensor) -> Any:
        return self._post(self._groups[self._stages[peer] > self._stage].recv, frame, peer)

    def move(self, transfers: Sequence[Transfer], together: bool) -> None:
        try:
            if together:
                operations = [dist.P2POp(dist.isend if t.outgoing else dist.irecv, t.tensor, t.peer) for t in transfers]
                for work in dist.batch_isend_irecv(operations):
                    work.wait()
                return
            for outgoing, peer, tensor in transfers:
                (dist.send if outgoing else dist.recv)(tensor, peer)
        except RuntimeError as error:
            for reason in filter(None, (self._reason_of(transfer.peer) for transfer in transfers)):
                raise PeerError(reason) from error
            raise

    def abort(self, reason: str) -> None:
        """Make whatever the peers wait for from this rank fail, with this reason."""
        self.report(reason)
        if not self._groups:  # the job's own group is not ours to close: its peers fail when this process ends
            return
        # gloo has no call to close a group, but closes one whose wait times out: so wait against the flow.
        onward, back = self._groups
        for stage, posts in ((self._stage + 1, (onward.recv, back.send)), (self._stage - 1, (onward.send, back.recv))):
            for post in posts if 0 <= stage < len(self._stages) else ():
                with contextlib.suppress(RuntimeError):
                    post([torch.zeros(1, device="cpu")], stage, 0).wait(datetime.timedelta(milliseconds=1))

    def _post(self, start: Callable[..., Any], frame: torch.Tensor, peer: int) -> _Watched:
        try:
            return _Watched(start([frame], self._stages[peer], 0), self._timeout, lambda error: self._lost(peer, error))
        except RuntimeError as error:
            raise self._lost(peer, error) from error

    def _lost(self, peer: int, error: Exception) -> PeerError:
        unexplained = f"rank {self._rank} lost its pipeline neighbour, rank {peer}, which died or is stuck: {error}"
        return PeerError(self._reason_of(peer) or unexplained)

    def _reason_of(self, peer: int) -> str:
        key = f"failed/{peer}"
        with contextlib.suppress(RuntimeError):  # the store may have gone with the peer
            if self._store.compare_set(key, "", _NO_FAILURE).decode() != _NO_FAILURE:  # unlike `get`, this never waits
                return str(self._store.get(key).decode())
        return ""
