"""Let every rank of the job hear a short text from each of the others, many times a step.

The texts go up and down a tree of sockets, on the caller's own thread. gloo's collectives pass through two more threads
and round a ring of all ranks, and a wait for one cannot be given up without leaving it to block the process's exit.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
from typing import Any, Callable, Dict, List

import torch.distributed as dist

from . import routes
from .agreement import Agreement, time_limit
from .gloo import reachable_address

FAN_OUT = 8
_SECONDS_A_LOOK = 0.25
Heard = Dict[str, List[int]]  # each text, with the ranks that said it
Look = Callable[[], None]  # called again and again during a wait, which it may end by raising


class _Link:
    """Carries one line of JSON at a time."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_SECONDS_A_LOOK)
        self.socket = connection

    def send(self, value: Any, look: Look) -> None:
        rest = memoryview(json.dumps(value).encode() + b"\n")
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except socket.timeout:
                look()

    def receive(self, look: Look) -> Any:
        line = bytearray()
        while not line.endswith(b"\n"):
            try:
                part = self.socket.recv(1 << 16)
            except socket.timeout:
                look()
                continue
            if not part:
                raise ConnectionError("a peer has closed its connection")
            line += part
        return json.loads(line)


class Tree:
    def __init__(self, parent: _Link | None, children: list[_Link]) -> None:
        self._parent, self._children = parent, children
        self._rank, self._size, self._process = dist.get_rank(), dist.get_world_size(), os.getpid()

    def exchange(self, text: str, look: Look) -> list[str] | None:
        """Each rank's text, or None if all are the same. Raises `OSError` if a rank has gone."""
        heard: Heard | None
        heard = below = {text: [self._rank]}
        for child in self._children:
            for theirs, ranks in child.receive(look).items():
                below.setdefault(theirs, []).extend(ranks)
        if self._parent is not None:
            self._parent.send(below, look)
            heard = self._parent.receive(look)
        elif len(below) == 1:
            heard = None
        for child in self._children:
            child.send(heard, look)
        if heard is None:
            return None
        by_rank = {rank: theirs for theirs, ranks in heard.items() for rank in ranks}
        return [by_rank[rank] for rank in range(self._size)]

    def close(self) -> None:
        """The neighbours' exchanges then fail, even if a forked child, such as a data loader's, holds the sockets."""
        for link in filter(None, (self._parent, *self._children)):
            with contextlib.suppress(OSError), link.socket:
                if os.getpid() == self._process:
                    link.socket.shutdown(socket.SHUT_RDWR)


def connect(subject: str) -> tuple[Tree | None, Any]:
    """All ranks must call it at the same point. Gives None on every rank if they cannot connect, and a store."""
    rank, size = dist.get_rank(), dist.get_world_size()
    address, store = reachable_address(subject, range(size))
    if not address:
        return None, store
    child_count = len(range(size)[rank * FAN_OUT + 1 :][:FAN_OUT])
    with routes.listen(address) if child_count else contextlib.nullcontext() as server:
        token = secrets.token_hex(16)  # whatever else finds the port is not taken for a rank
        if server is not None:
            store.set(f"tree/{rank}", f"{address} {server.getsockname()[1]} {token}")
        parent = _call(store.get(f"tree/{(rank - 1) // FAN_OUT}").decode()) if rank else None
        outcome = Agreement(f"{subject} (tree)", "no" if rank and parent is None else "yes")
        if outcome.wait("connect to its peers").anyone_said("no"):
            Tree(parent, []).close()
            return None, store
        return Tree(parent, [] if server is None else _answer(server, token, child_count)), store


def _call(place: str) -> _Link | None:
    address, port, token = place.split()
    try:
        connection = socket.create_connection((address, int(port)), time_limit())
        connection.sendall(token.encode())
    except OSError:
        return None
    return _Link(connection)


def _answer(server: socket.socket, token: str, count: int) -> list[_Link]:
    """They have all called by now."""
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
