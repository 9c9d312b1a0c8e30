"""Carry frames among the device tensors, for hosts that gloo cannot connect.

Nothing can be posted early there, since a pair's transfers match strictly in turn. So frames wait for the commit, where
all that one rank has for another goes in an envelope of fixed size, and what does not fit follows it.
"""

from __future__ import annotations

import functools
import struct
from typing import Callable, Collection, NamedTuple

import torch

from ..errors import BoundaryError
from .frames import LARGEST_FRAME
from .transport import Transfer, Transport

_LENGTH = struct.Struct("<Q")
_ENVELOPE = 2048
_MOST_BYTES = 4 * LARGEST_FRAME


class _Work(NamedTuple):
    wait: Callable[[], None]


def _tensor_of(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _bytes_of(tensor: torch.Tensor) -> bytearray:
    data = bytearray(tensor.numel())
    _tensor_of(data).copy_(tensor)
    return data


class InBandFrames:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._outgoing: dict[int, bytearray] = {}
        self._arrived: dict[int, bytearray] = {}

    def send_frame(self, peer: int, frame: torch.Tensor) -> _Work:
        self._outgoing.setdefault(peer, bytearray()).extend(_bytes_of(frame))
        return _Work(lambda: None)

    def receive_frame(self, peer: int, frame: torch.Tensor) -> _Work:
        return _Work(functools.partial(self._fill, peer, frame))

    def exchange(self, senders: Collection[int], together: bool) -> None:
        """Send the waiting frames, and fetch those of `senders`. Fetching makes the host wait for the device."""
        outgoing, self._outgoing = self._outgoing, {}
        for data in outgoing.values():
            data[:0] = _LENGTH.pack(_LENGTH.size + len(data))
        envelopes = {peer: data[:_ENVELOPE].ljust(_ENVELOPE, b"\0") for peer, data in outgoing.items()}
        arrived = self._move(envelopes, dict.fromkeys(senders, _ENVELOPE), together)
        lengths = {peer: _LENGTH.unpack_from(data)[0] for peer, data in arrived.items()}
        for peer in (peer for peer, length in lengths.items() if length > _MOST_BYTES):
            raise BoundaryError(f"refused a frame from rank {peer}: its envelope is garbled")
        overflow = {peer: data[_ENVELOPE:] for peer, data in outgoing.items() if len(data) > _ENVELOPE}
        rest = self._move(overflow, {peer: n - _ENVELOPE for peer, n in lengths.items() if n > _ENVELOPE}, together)
        for peer, data in arrived.items():
            self._arrived[peer] = data[_LENGTH.size : lengths[peer]] + rest.get(peer, b"")

    def _move(self, outgoing: dict[int, bytearray], incoming: dict[int, int], together: bool) -> dict[int, bytearray]:
        device = self._transport.device
        sends = [Transfer(True, to, _tensor_of(data).to(device, non_blocking=True)) for to, data in outgoing.items()]
        buffers = {peer: torch.empty(size, dtype=torch.uint8, device=device) for peer, size in incoming.items()}
        if transfers := sends + [Transfer(False, peer, buffer) for peer, buffer in buffers.items()]:
            self._transport.move(transfers, together)
        return {peer: _bytes_of(buffer) for peer, buffer in buffers.items()}

    def _fill(self, peer: int, frame: torch.Tensor) -> None:
        data, size = self._arrived.get(peer, bytearray()), frame.numel()
        if len(data) < size:
            raise BoundaryError(f"rank {peer} sent fewer frames than were due: the stages' schedules disagree")
        frame.copy_(_tensor_of(data[:size]))
        del data[:size]
