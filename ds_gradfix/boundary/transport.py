"""Move bytes between neighbouring ranks: frames over gloo, device tensors over the job's own backend."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import torch
import torch.distributed as dist

from ..errors import PeerError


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

    def abort(self, reason: str) -> None:
        """Make whatever the peers wait for from this rank fail, with this reason."""


def _timeout_of_the_job(device: torch.device) -> dict[str, Any]:
    """The side groups wait as long as the user lets the job's own group wait."""
    try:
        return {"timeout": dist.group.WORLD._get_backend(device).options._timeout}
    except (AttributeError, RuntimeError):
        return {}


class _Watched:
    def __init__(self, work: Any, explain: Callable[[Exception], PeerError]) -> None:
        self._work, self._explain = work, explain

    def wait(self) -> None:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise self._explain(error) from error


class DistributedTransport:
    """Every rank of the job must create this at the same point, with the same `pipelines` (ranks in stage order).

    Frames use one gloo group for each direction. Between two ranks a group then holds only sends or only receives,
    so a receive that is posted early cannot get ahead of a send. Device tensors are moved only when the schedule says
    so, on the default group, in the order that the framework itself uses.
    """

    def __init__(self, pipelines: Sequence[Sequence[int]], device: torch.device) -> None:
        self.device = device
        self._rank = dist.get_rank()
        self._groups: dict[tuple[int, int], Any] = {}  # by (sender, receiver)
        for ranks in pipelines:
            onward, back = (dist.new_group(list(ranks), backend="gloo", **_timeout_of_the_job(device)) for _ in "ab")
            for earlier, later in zip(ranks, ranks[1:]):
                if self._rank in (earlier, later):
                    self._groups[earlier, later], self._groups[later, earlier] = onward, back

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cpu)

    def send_frame(self, peer: int, frame: torch.Tensor) -> Any:
        return self._post(dist.isend, frame, peer, self._groups[self._rank, peer])

    def receive_frame(self, peer: int, frame: torch.Tensor) -> Any:
        return self._post(dist.irecv, frame, peer, self._groups[peer, self._rank])

    def move(self, transfers: Sequence[Transfer], together: bool) -> None:
        if together:
            operations = [dist.P2POp(dist.isend if t.outgoing else dist.irecv, t.tensor, t.peer) for t in transfers]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            return
        for outgoing, peer, tensor in transfers:
            (dist.send if outgoing else dist.recv)(tensor, peer)

    def abort(self, reason: str) -> None:
        with contextlib.suppress(RuntimeError):
            dist.distributed_c10d._get_default_store().set(f"ds_gradfix/failed/{self._rank}", reason)
        # gloo has no call to close a group, but closes one whose wait times out: so wait against the flow.
        for (sender, receiver), group in self._groups.items():
            post, peer = (dist.irecv, receiver) if sender == self._rank else (dist.isend, sender)
            with contextlib.suppress(RuntimeError):
                post(torch.zeros(1, device="cpu"), peer, group).wait(datetime.timedelta(milliseconds=1))

    def _post(self, start: Callable[..., Any], frame: torch.Tensor, peer: int, group: Any) -> _Watched:
        try:
            return _Watched(start(frame, peer, group), lambda error: self._lost(peer, error))
        except RuntimeError as error:
            raise self._lost(peer, error) from error

    def _lost(self, peer: int, error: Exception) -> PeerError:
        key = f"ds_gradfix/failed/{peer}"
        with contextlib.suppress(RuntimeError):  # the store may have gone with the peer
            store = dist.distributed_c10d._get_default_store()
            if store.compare_set(key, "", "?") != b"?":  # unlike `get`, this never waits
                return PeerError(store.get(key).decode())
        return PeerError(f"rank {self._rank} lost its pipeline neighbour, rank {peer}, which died or is stuck: {error}")
