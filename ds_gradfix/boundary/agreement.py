"""Check that every rank runs the same protocol, without sending anything that a rank without the plugin would misread.

Ranks meet in the job's key-value store. `post` never blocks, so a patch can post before the framework's own start-up
collectives and check after them: by then every rank that has the patch has posted, and the time limit can be short.
"""

from __future__ import annotations

import collections
import math
import os
import time
from typing import Any, Sequence

import torch.distributed as dist

from ..errors import PeerError, SettingsError

DEFAULT_SECONDS = 10.0
_MOST_RANKS_NAMED = 16
_rounds: collections.Counter[str] = collections.Counter()


def time_limit(default: float = DEFAULT_SECONDS) -> float:
    text = os.environ.get("DS_GRADFIX_TIMEOUT", "")
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise SettingsError(f"DS_GRADFIX_TIMEOUT must be a positive number of seconds, not {text!r}")
    return seconds


def _named(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_RANKS_NAMED} more" if len(ranks) > _MOST_RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_RANKS_NAMED]))}{more}"


class Agreement:
    """Creating one posts this rank's `statement`. All `ranks` must create theirs in the same order for a patch."""

    def __init__(self, patch_id: str, statement: str, ranks: Sequence[int] | None = None) -> None:
        self._patch_id, self._statement = patch_id, statement
        self._ranks = sorted(range(dist.get_world_size()) if ranks is None else ranks)
        self._store: Any = dist.distributed_c10d._get_default_store()
        # torchrun keeps its store when it restarts the workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        topic = f"ds_gradfix/{attempt}/{patch_id}/{hash(tuple(self._ranks))}"
        _rounds[topic] += 1
        self._topic = f"{topic}/{_rounds[topic]}"
        self._store.set(f"{self._topic}/rank/{dist.get_rank()}", statement)
        for counter in (f"said/{statement}", "count", f"posted/{dist.get_rank()}"):
            self._store.add(f"{self._topic}/{counter}", 1)

    def check(self, default_seconds: float = DEFAULT_SECONDS) -> None:
        """Raise `PeerError`, naming the ranks, unless all have posted the same statement within the time limit."""
        self._wait_for_all(default_seconds)
        # Counters keep the good case at a few requests a rank, whatever the size of the job.
        if self._read(f"said/{self._statement}") >= len(self._ranks):
            return
        said = self.statements()
        others = [rank for rank in self._ranks if said[rank] != self._statement]
        raise PeerError(
            f"ranks disagree on the ds_gradfix patch {self._patch_id}: rank {dist.get_rank()} has "
            f"{self._statement!r}, unlike {_named(others)} ({said[others[0]]!r}). "
            "Use the same release and settings of ds_gradfix on every rank."
        )

    def statements(self, default_seconds: float = DEFAULT_SECONDS) -> dict[int, str]:
        """What each rank has posted, for statements that may differ."""
        self._wait_for_all(default_seconds)
        return {rank: self._store.get(f"{self._topic}/rank/{rank}").decode() for rank in self._ranks}

    def _wait_for_all(self, default_seconds: float) -> None:
        seconds = time_limit(default_seconds)
        deadline, pause = time.monotonic() + seconds, 0.001
        while self._read("count") < len(self._ranks):
            late = time.monotonic() > deadline
            if late and (missing := [rank for rank in self._ranks if not self._read(f"posted/{rank}")]):
                raise PeerError(
                    f"{_named(missing)} did not confirm the ds_gradfix patch {self._patch_id} within {seconds:g} s. "
                    "Install ds_gradfix and turn it on for every rank, or raise DS_GRADFIX_TIMEOUT if a rank is slow."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

    def _read(self, counter: str) -> int:
        return int(self._store.add(f"{self._topic}/{counter}", 0))
