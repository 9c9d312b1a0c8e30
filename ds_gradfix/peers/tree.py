"""Let some ranks combine small values on their hosts, many times a step.

The values go up and down a tree of sockets, on the caller's own thread. gloo opens a socket for each peer, its
collectives pass through two more threads, and a wait for one cannot be given up without blocking the process's exit.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
from typing import Any, Callable, Sequence

import torch.distributed as dist

from . import routes
from .agreement import time_limit
from .job import is_dry_run, job_store
from .meeting import Meeting

FAN_OUT = 3
_SECONDS_A_LOOK = 0.25
Look = Callable[[], None]  # called again and again during a wait, which it may end by raising


class _Link:
    """Carries one line at a time."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_SECONDS_A_LOOK)
        self.socket = connection

    def send(self, line: bytes, look: Look) -> None:
        rest = memoryview(line + b"\n")
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except socket.timeout:
                look()

    def receive(self, look: Look) -> bytes:
        line = bytearray()
        while line[-1:] != b"\n":
            try:
                part = self.socket.recv(1 << 16)
            except socket.timeout:
                look()
                continue
            if not part:
                raise ConnectionError("a peer has closed its connection")
            line += part
        return bytes(line[:-1])


def _parent_of(index: int) -> int:
    return (index - 1) // FAN_OUT


def _where_texts_change(branches: list[bytes]) -> bytes:
    """A branch lists the index and text of its top rank, and of each rank in it that is unlike its parent."""
    (own,), *below = map(json.loads, branches)
    changes = [entry for top, *rest in below for entry in ([top] if top[1] != own[1] else []) + rest]
    return json.dumps([own, *changes]).encode()


class Tree:
    """Ranks go by their index among those that have connected."""

    def __init__(self, index: int, size: int, parent: _Link | None, children: list[_Link]) -> None:
        self._index, self._size, self._parent, self._children = index, size, parent, children
        self._process = os.getpid()

    def combine(self, line: bytes, merge: Callable[[list[bytes]], bytes], look: Look) -> bytes:
        """`merge` makes one line of a rank's own and its branches'. Raises `OSError` if a rank has gone."""
        if self._children:
            line = merge([line, *[child.receive(look) for child in self._children]])
        if self._parent is not None:
            self._parent.send(line, look)
            line = self._parent.receive(look)
        for child in self._children:
            child.send(line, look)
        return line

    def exchange(self, text: str, look: Look) -> list[str] | None:
        """Each rank's text, or None if all are the same."""
        heard = dict(json.loads(self.combine(json.dumps([[self._index, text]]).encode(), _where_texts_change, look)))
        if len(heard) == 1:
            return None
        texts = [heard[0]]
        for index in range(1, self._size):
            texts.append(heard.get(index, texts[_parent_of(index)]))
        return texts

    def close(self) -> None:
        """The neighbours' exchanges then fail, even if a forked child, such as a data loader's, holds the sockets."""
        for link in filter(None, (self._parent, *self._children)):
            with contextlib.suppress(OSError), link.socket:
                if os.getpid() == self._process:
                    link.socket.shutdown(socket.SHUT_RDWR)


def connect(subject: str, ranks: Sequence[int] | None = None) -> tuple[Tree | None, Any]:
    """All of `ranks`, by default the job's, must call it at the same point.

    Gives None on every rank if they cannot connect, and a store with keys that only they share.
    """
    if is_dry_run():
        return None, job_store()
    meeting = Meeting(subject, range(dist.get_world_size()) if ranks is None else ranks)
    way = meeting.first_way_that_works()
    tree = way and _grow(meeting, way.address)
    if tree is None:
        meeting.say_that_it_failed()
    return tree, meeting.store


def _grow(meeting: Meeting, address: str) -> Tree | None:
    index, size = meeting.index, len(meeting.ranks)
    child_count = len(range(size)[index * FAN_OUT + 1 :][:FAN_OUT])
    with routes.listen(address) if child_count else contextlib.nullcontext() as server:
        token = secrets.token_hex(16)  # whatever else finds the port is not taken for a rank
        if server is not None:
            meeting.store.set(f"tree/{index}", f"{address} {server.getsockname()[1]} {token}")
        parent = None
        if index:
            place = meeting.store.get(f"tree/{_parent_of(index)}").decode()
            with meeting.noting_problems():
                parent = _call(place)
        if not meeting.all_say(parent is not None or not index):
            Tree(index, size, parent, []).close()
            return None
        return Tree(index, size, parent, [] if server is None else _answer(server, token, child_count))


def _call(place: str) -> _Link:
    address, port, token = place.split()
    connection = socket.create_connection((address, int(port)), time_limit())
    connection.sendall(token.encode())
    return _Link(connection)


def _answer(server: socket.socket, token: str, count: int) -> list[_Link]:
    """Accepts the children, which have all connected by now, and drops any caller that lacks the token."""
    links: list[_Link] = []
    server.settimeout(time_limit())
    while len(links) < count:
        connection, _ = server.accept()
        connection.settimeout(time_limit())
        with contextlib.suppress(OSError):
            if connection.recv(len(token), socket.MSG_WAITALL) == token.encode():
                links.append(_Link(connection))
                continue
        connection.close()
    return links
