"""A rank that is blocked in a collective can say nothing, so a thread speaks for it."""

from __future__ import annotations

import atexit
import contextlib
import threading
import weakref
from typing import Protocol

SECONDS_A_LOOK = 0.5
_MOST_LOOKS_SKIPPED = 16


class Watched(Protocol):
    def progress(self) -> int:
        """A count that grows while the rank gets on."""

    def look(self, is_stalled: bool, is_due: bool) -> None:
        """Runs on the watchdog's thread. It may use the job's store if `is_due`: in a stall, and less often later."""


class Watchdog:
    """Runs until it is stopped, or `watched` is freed."""

    def __init__(self, watched: Watched, pause: float = SECONDS_A_LOOK) -> None:
        self._watched, self._pause, self._stopped = weakref.ref(watched), pause, threading.Event()
        self._thread = threading.Thread(target=self._run, name="ds_gradfix watchdog", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # Python aborts if it shuts down while a thread is inside torch's C++ code

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(SECONDS_A_LOOK)

    def _run(self) -> None:
        last = stalled_looks = 0
        with contextlib.suppress(RuntimeError, ValueError):  # the job is ending, and its store is gone
            while not self._stopped.wait(self._pause) and (watched := self._watched()) is not None:
                now = watched.progress()
                last, stalled_looks = now, stalled_looks + 1 if now == last else 0
                is_due = stalled_looks < _MOST_LOOKS_SKIPPED or stalled_looks % _MOST_LOOKS_SKIPPED == 0
                watched.look(stalled_looks > 0, stalled_looks > 0 and is_due)
                del watched
