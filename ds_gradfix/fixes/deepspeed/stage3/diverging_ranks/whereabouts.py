"""Say in the job's store where a stalled rank is, for the error of the peers that wait for it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable, NamedTuple

import torch.distributed as dist

from .....peers.job import job_timeout
from .....peers.watchdog import SECONDS_A_LOOK, Watchdog
from .intents import Intent, by_rank

_BLOCKING_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_PLUMBING = ("torch.", "deepspeed.comm.", "ds_gradfix.registry.", "ds_gradfix.fixes.")


class Sighting(NamedTuple):
    words: str
    is_deadlock: bool


class _Post(NamedTuple):
    rounds: int = -1
    words: str = "has not said where it is, so it may have failed"
    is_in_round: bool = False
    is_stuck: bool = False  # in one call of torch.distributed, for a third of the job's timeout


class Whereabouts:
    def __init__(self, store: Any, in_words: Callable[[Intent], str]) -> None:
        self.rounds = 0  # that are over
        self.intent: Intent | None = None  # while this rank is in a round
        self.limit = job_timeout().total_seconds()
        self._store, self._in_words = store, in_words
        self._rank, self._size, self._trainer = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        self._call: FrameType | None = None
        self._call_since = 0.0
        self._posted = _Post()
        store.set(f"where/{self._rank}", json.dumps(self._posted))
        self.watchdog = Watchdog(self, min(SECONDS_A_LOOK, self.limit / 30))

    def of_all(self) -> Sighting:
        """Where every rank is. Only a rank that is in a round may ask."""
        posts = [self._now() if rank == self._rank else self._read(rank) for rank in range(self._size)]
        outside = [post for post in posts if not post.is_in_round]
        words = by_rank({rank: post.words for rank, post in enumerate(posts)})
        return Sighting(words, bool(outside) and all(post.is_stuck for post in outside))

    def progress(self) -> int:
        return self.rounds

    def look(self, is_stalled: bool, is_due: bool) -> None:
        if not is_stalled:
            self._call = None
            return
        post = self._now()
        has_news = (post.is_in_round, post.is_stuck) != (self._posted.is_in_round, self._posted.is_stuck)
        if post != self._posted and (is_due or has_news):
            self._posted = post
            self._store.set(f"where/{self._rank}", json.dumps(post))

    def _now(self) -> _Post:
        if (intent := self.intent) is not None:
            return _Post(self.rounds, self._in_words(intent), is_in_round=True)
        frame = sys._current_frames().get(self._trainer)
        if frame is None:
            return _Post()
        if frame.f_globals.get("__name__") not in _BLOCKING_MODULES:
            self._call = None
            return _Post(self.rounds, f"is at {_caller(frame)}")
        if frame is not self._call:
            self._call, self._call_since = frame, time.monotonic()
        is_stuck = time.monotonic() - self._call_since > self.limit / 3
        return _Post(self.rounds, f"waits in {frame.f_code.co_name}, called at {_caller(frame)}", is_stuck=is_stuck)

    def _read(self, rank: int) -> _Post:
        with contextlib.suppress(RuntimeError):  # the rank that held the store has gone
            post = _Post(*json.loads(self._store.get(f"where/{rank}")))
            if post.rounds == self.rounds:
                return post
        return _Post()


def _caller(frame: FrameType) -> str:
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
