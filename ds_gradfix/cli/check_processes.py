"""Start a command so that every process that comes of it can be ended."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import IO, Iterator, Mapping, Sequence

from ..errors import SettingsError

_PR_SET_CHILD_SUBREAPER = 36
_CLUSTER_LAUNCHERS = ("srun", "mpirun", "mpiexec", "pdsh")  # which pass a SIGTERM on to other hosts
_LAUNCHER_SECONDS = 3.0


@contextlib.contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Launchers put their workers in sessions of their own, so a process group is not enough: orphans are adopted."""
    others = set(_descendants(frozenset()))
    _adopt_orphans(True)
    try:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            raise SettingsError(f"cannot run {command[0]!r}: {error.strerror}") from None
        try:
            yield process
        finally:
            _end(process, frozenset(others))
    finally:
        _adopt_orphans(False)


def _adopt_orphans(on: bool) -> None:
    with contextlib.suppress(OSError, AttributeError):  # not Linux
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)


def _descendants(but: frozenset[int]) -> dict[int, str]:
    """Of this process, parents first, with their names. Leaves out those in `but`, and theirs."""
    children: dict[int, dict[int, str]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            head, _, tail = stat.read_text(errors="replace").rpartition(")")
            children.setdefault(int(tail.split()[1]), {})[int(stat.parent.name)] = head.partition("(")[2]
    found, parents = {}, [os.getpid()]
    for parent in parents:
        own = {pid: name for pid, name in children.get(parent, {}).items() if pid not in but}
        found.update(own)
        parents += own
    return found


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _end(process: subprocess.Popen[bytes], others: frozenset[int]) -> None:
    """With SIGKILL, and parents first: scripts save when they get a SIGTERM, and shells go on to their next line."""
    remote = {pid for pid, name in _descendants(others).items() if name in _CLUSTER_LAUNCHERS}
    for pid in _descendants(others):
        _signal(pid, signal.SIGTERM if pid in remote else signal.SIGKILL)
    time.sleep(_LAUNCHER_SECONDS if remote else 0)
    _signal(-process.pid, signal.SIGKILL)
    process.wait()
    deadline = time.monotonic() + 60  # a process that is stuck in a driver cannot be ended
    while (left := _descendants(others)) and time.monotonic() < deadline:
        for pid in left:
            _signal(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.02)
