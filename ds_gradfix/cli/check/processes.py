"""Start a command so that every process that comes of it is ended, however we end ourselves.

A keeper process starts the command. Launchers put their workers in sessions of their own, so it adopts orphans. When
its pipe to us closes, even by our SIGKILL, it ends them all and leaves the command's surroundings.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from typing import IO, Any, Callable, ContextManager, Iterator, Mapping, Optional, Sequence

import psutil

from ...errors import SettingsError

Surroundings = ContextManager[Optional[Callable[[], None]]]  # gives the command's `preexec_fn`
_PR_SET_CHILD_SUBREAPER = 36
_LAUNCHER_SECONDS = 15.0  # in which launchers end their ranks on other hosts
_KILL_SECONDS = 60.0  # a process that is stuck in a driver cannot be ended


class RunningCommand:
    def __init__(self, keeper: int, pipe: Any) -> None:
        self._keeper, self._pipe = psutil.Process(keeper), pipe

    def exit_code(self) -> int | None:
        """None while the command runs. Only one call gets the code."""
        try:
            answer: int | SettingsError | None = self._pipe.recv() if self._pipe.poll() else None
        except EOFError:
            raise SettingsError("the process that watches over the job has ended") from None
        if isinstance(answer, SettingsError):
            raise answer
        return answer

    def processes(self) -> list[psutil.Process]:
        return list(self._keeper.children(recursive=True))


@contextlib.contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], surroundings: Surroundings
) -> Iterator[RunningCommand]:
    ours, keepers = multiprocessing.Pipe()

    def keep() -> None:
        ours.close()
        _outlast_signals_and_adopt_orphans()
        with surroundings as enter, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            try:
                process = subprocess.Popen(
                    command, env=environment, start_new_session=True, preexec_fn=enter, **options
                )
            except OSError as error:
                keepers.send(SettingsError(f"cannot run {command[0]!r}: {error.strerror}"))
                return
            try:
                while not keepers.poll(0.02):
                    if process.poll() is not None:
                        keepers.send(process.returncode)
                        keepers.poll(None)
            finally:
                _end_descendants()

    keeper = multiprocessing.get_context("fork").Process(target=keep)
    keeper.start()
    keepers.close()
    try:
        assert keeper.pid is not None
        yield RunningCommand(keeper.pid, ours)
    finally:
        ours.close()
        keeper.join()


def _outlast_signals_and_adopt_orphans() -> None:
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # the command would inherit SIG_IGN
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_descendants() -> None:
    """Parents first, or a shell would go on to its next line. What a launcher starts to end its ranks may finish."""
    _send(signal.SIGTERM, _descendants())
    started = time.monotonic()
    while (left := _descendants()) and (waited := time.monotonic() - started) < _LAUNCHER_SECONDS + _KILL_SECONDS:
        if waited > _LAUNCHER_SECONDS:
            _send(signal.SIGKILL, left)
        psutil.wait_procs(left, timeout=0.05)


def _descendants() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))


def _send(number: int, processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
