"""One-way streams of frames between two hosts.

A frame is a header, the message's host tensors, and its description unless the receiver has that already. Send and
receive must agree on the size, so each header announces the size of the next frame. The receiver can then post that
receive early, and a steady stream costs one message a crossing. A frame that does not fit is announced by a header
alone, and follows it.
"""

from __future__ import annotations

import struct
from typing import Any, Callable, Sequence

import torch

from ..errors import BoundaryError
from . import PROTOCOL
from . import description as descriptions
from .description import ALIGNMENT, Description
from .packing import Packing

SMALLEST_FRAME = 512
LARGEST_ANNOUNCED = 1 << 26
LARGEST_FRAME = 1 << 34
SLOTS = 64  # descriptions that both ends remember
_MAGIC = b"GFX%d" % PROTOCOL
_HEADER = struct.Struct("<4sIIQQ")  # magic, slot, description bytes, frame bytes, next frame's bytes
_BODY = ALIGNMENT

Post = Callable[[torch.Tensor], Any]  # starts a send or a receive, and returns something to wait() on


def _new_frame(size: int) -> tuple[memoryview, torch.Tensor]:
    """The same aligned bytes, for Python and for torch."""
    memory = bytearray(size + ALIGNMENT)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % ALIGNMENT
    view = memoryview(memory)[start : start + size]
    return view, torch.frombuffer(view, dtype=torch.uint8)


class Outbox:
    def __init__(self, post: Post, sender: str) -> None:
        self._post, self._sender = post, sender
        self._slots: dict[Description, tuple[int, Packing]] = {}
        self._announced, self._last_size = SMALLEST_FRAME, 0
        self._in_flight: list[tuple[Any, torch.Tensor]] = []

    def send(self, description: Description, tensors: Sequence[torch.Tensor], device: Any) -> list[torch.Tensor]:
        """Start the frame on its way without waiting, and return the device messages that must follow it."""
        text, known = b"", self._slots.get(description)
        if known is None:
            text = descriptions.encode(description, self._sender)
            if len(self._slots) == SLOTS:
                self._slots.clear()
            known = self._slots[description] = len(self._slots), Packing(description)
        slot, packing = known
        bare_size = _BODY + packing.frame_bytes
        size = bare_size + len(text)
        if size > LARGEST_FRAME:
            raise BoundaryError(f"{self._sender} cannot send {size} bytes of CPU tensors; the limit is {LARGEST_FRAME}")
        # A wrong guess sends padding, so guess only once the size has repeated.
        steady = bare_size == self._last_size and SMALLEST_FRAME < bare_size <= LARGEST_ANNOUNCED
        following = bare_size if steady else SMALLEST_FRAME
        header = _HEADER.pack(_MAGIC, slot, len(text), size, following)
        frames = [_new_frame(self._announced), *([_new_frame(size)] if size > self._announced else [])]
        frames[0][0][: len(header)] = header
        view = frames[-1][0]
        view[bare_size:size] = text
        messages = packing.pack(tensors, view[_BODY:], device)
        self._in_flight += [(self._post(frame), frame) for _, frame in frames]
        self._announced, self._last_size = following, bare_size
        return messages

    def settle(self) -> None:
        """Wait until the frames sent so far have left, which bounds how far a fast stage runs ahead."""
        while self._in_flight:
            self._in_flight.pop(0)[0].wait()


class Inbox:
    def __init__(self, post: Post, sender: str) -> None:
        self._post, self._sender = post, sender
        self._slots: dict[int, Packing] = {}
        self._announced = SMALLEST_FRAME
        self._expected = 0
        self._posted: tuple[memoryview, Any] | None = None

    def expect(self, count: int) -> None:
        """A hint that more frames are certain to come, so that a receive can be waiting for each."""
        self._expected += count
        if self._expected and self._posted is None:
            self._posted = self._start(self._announced)

    def forget_expectations(self) -> None:
        self._expected = 0

    def receive(self) -> tuple[Packing, memoryview]:
        """Wait for the next frame. Returns how it is packed, and its body."""
        view, work = self._posted or self._start(self._announced)
        self._posted = None
        work.wait()
        magic, slot, text_size, size, following = _HEADER.unpack_from(view)
        if magic != _MAGIC or slot >= SLOTS or not SMALLEST_FRAME <= following <= LARGEST_ANNOUNCED:
            raise self._refusal("its header is garbled")
        if text_size > descriptions.MAX_BYTES or size > LARGEST_FRAME:
            raise self._refusal(f"it claims {size} bytes, {text_size} of them description, which is over the limit")
        if size > len(view):
            view, work = self._start(size)
            work.wait()
        if text_size:
            self._slots[slot] = Packing(descriptions.decode(bytes(view[size - text_size : size]), self._sender))
        packing = self._slots.get(slot)
        if packing is None or _BODY + packing.frame_bytes + text_size != size:
            raise self._refusal("it does not match its description")
        self._announced = following
        self.expect(-1 if self._expected else 0)
        return packing, view[_BODY:]

    def _start(self, size: int) -> tuple[memoryview, Any]:
        view, frame = _new_frame(size)
        return view, self._post(frame)

    def _refusal(self, problem: str) -> BoundaryError:
        return BoundaryError(f"refused a frame from {self._sender}: {problem}")
