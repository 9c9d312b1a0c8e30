"""Check that every rank runs the same protocol, without sending anything that a rank without the plugin would misread.

Ranks meet in the job's key-value store. Posting never blocks, so a patch can post before the framework's own start-up
collectives and `check` after them: by then every rank that has the patch has posted, and the time limit can be short.
Anywhere else a silent rank may only be slow, so `wait` first, which has no limit of ours.
"""

from __future__ import annotations

import math
import os
import time
from typing import Any, Sequence

import torch.distributed as dist

from ..errors import PeerError, SettingsError
from ..log import listed, say
from .job import PerDefaultGroup, is_dry_run, job_store, job_timeout

DEFAULT_SECONDS = 10.0
_SECONDS_BEFORE_NOTICE = 30.0
_MOST_RANKS_NAMED = 16
_RANKS_PER_COUNTER = 62  # one bit each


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
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks, _MOST_RANKS_NAMED)}"


def _beyond(statement: str, other: str) -> str:
    return ", ".join(word for word in statement.split() if word not in other.split()) or "only what both have"


class _Topic:
    """The agreements of some ranks on one topic, within the life of one default group.

    A new default group may find the old one's keys in its store, as under torchrun, and may have new members. So the
    store, not the process, counts the groups that each rank has been in, and each gets a generation of keys.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.store = job_store()
        self.rounds = 0
        self._join_next()
        # torchrun counts restarts on each node alone, so the count can only say that this rank is behind.
        while self._generation <= int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")):
            self._join_next()

    def _join_next(self) -> None:
        self._generation = self.store.add(f"{self._name}/joined/{dist.get_rank()}", 1)
        self.store.add(f"{self._name}/opened/{self._generation}", 1)

    def prefix(self) -> str:
        # A rank is behind if it failed, in an earlier group, before it had posted anything.
        while self.store.add(f"{self._name}/opened/{self._generation + 1}", 0):
            self._join_next()
        return f"{self._name}/{self._generation}"


_topics: PerDefaultGroup[dict[str, _Topic]] = PerDefaultGroup(dict)


class Agreement:
    """Creating one posts this rank's `statement`. All `ranks` must create theirs in the same order for a topic."""

    def __init__(self, subject: str, statement: str, ranks: Sequence[int] | None = None) -> None:
        self._subject, self._statement = subject, statement
        self._ranks = sorted(range(dist.get_world_size()) if ranks is None else ranks)
        if is_dry_run():
            self._ranks = [dist.get_rank()]
        name, topics = f"ds_gradfix/{subject}/{hash(tuple(self._ranks))}", _topics()
        if name not in topics:
            topics[name] = _Topic(name)
        self._topic, self._store = topics[name], topics[name].store
        self._topic.rounds += 1
        self._round, self._prefix = self._topic.rounds, ""
        self._post()

    def wait(self, purpose: str, group: Any = None) -> Agreement:
        """Wait for every rank's statement for as long as the default group, or `group`, would wait in a collective.

        `purpose` completes "has waited for rank 1 to ...", which is logged if the wait is long.
        """
        limit, start = job_timeout(group).total_seconds(), time.monotonic()
        notice = time_limit(_SECONDS_BEFORE_NOTICE)
        while missing := self._missing_at(start + min(notice, limit)):
            if notice >= limit:
                raise PeerError(
                    f"{_named(missing)} did not {purpose} within {limit:g} s, the timeout of the process group "
                    f"(ds_gradfix, {self._subject}). Check that every rank is alive and has ds_gradfix turned on."
                )
            say(
                f"{self._subject}: rank {dist.get_rank()} has waited {notice:g} s for {_named(missing)} to {purpose}, "
                f"and will wait up to {limit:g} s, the timeout of the process group"
            )
            notice *= 4
        return self

    def check(self) -> None:
        """Raise `PeerError`, naming the ranks, unless all have posted the same statement within the time limit."""
        self._wait_for_all()
        if self.is_unanimous():
            return
        others = self._absent_from(f"said/{self._statement}", self._ranks)
        theirs = self._statement_of(others[0])
        raise PeerError(
            f"ranks disagree on the ds_gradfix patches for {self._subject}: rank {dist.get_rank()} has "
            f"{_beyond(self._statement, theirs)}, unlike {_named(others)} "
            f"({_beyond(theirs, self._statement)}). "
            "Use the same release and settings of ds_gradfix on every rank."
        )

    def statements(self) -> dict[int, str]:
        """What each rank has posted, for statements that may differ."""
        self._wait_for_all()
        return {rank: self._statement_of(rank) for rank in self._ranks}

    def require(self, ranks: Sequence[int]) -> Agreement:
        """Apply the short time limit to just these ranks, for when a collective has brought only them together."""
        self._wait_for_all(ranks)
        return self

    def is_unanimous(self) -> bool:
        """Call it after `wait`. It is one request, whatever the size of the job."""
        return self._read(f"said/{self._statement}") >= len(self._ranks)

    def anyone_said(self, statement: str) -> bool:
        """Call it after `wait`."""
        return self._read(f"said/{statement}") > 0

    def private_store(self) -> Any:
        """Keys that only the ranks of this agreement share, and that no earlier one has used. Call it after `wait`."""
        return dist.PrefixStore(f"{self._prefix}/private", self._store)

    def _post(self) -> None:
        prefix = f"{self._topic.prefix()}/{self._round}"
        if prefix != self._prefix:
            self._prefix = prefix
            self._store.set(f"{prefix}/rank/{dist.get_rank()}", self._statement)
            block, bit = divmod(dist.get_rank(), _RANKS_PER_COUNTER)
            for counter in (f"said/{self._statement}", "count"):  # whoever sees the count must find the rest
                self._store.add(f"{prefix}/{counter}/by/{block}", 1 << bit)
                self._store.add(f"{prefix}/{counter}", 1)

    def _wait_for_all(self, ranks: Sequence[int] | None = None) -> None:
        seconds = time_limit()
        if missing := self._missing_at(time.monotonic() + seconds, ranks):
            raise PeerError(
                f"{_named(missing)} did not confirm the ds_gradfix patches for {self._subject} "
                f"within {seconds:g} s. Install ds_gradfix and turn it on for every rank, "
                "or raise DS_GRADFIX_TIMEOUT if a rank is slow."
            )

    def _missing_at(self, deadline: float, ranks: Sequence[int] | None = None) -> list[int]:
        """Return as soon as `ranks`, by default all, have posted, or else at the deadline."""
        pause = 0.001
        while True:
            self._post()
            if self._read("count") >= len(self._ranks):
                return []
            late = time.monotonic() > deadline
            if late or ranks:
                missing = self._absent_from("count", ranks or self._ranks)
                if late or not missing:
                    return missing
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

    def _absent_from(self, counter: str, ranks: Sequence[int]) -> list[int]:
        """When a large job fails, every rank asks this at once, so it must not take a request for each rank."""
        places = [divmod(rank, _RANKS_PER_COUNTER) for rank in ranks]
        present = {block: self._read(f"{counter}/by/{block}") for block in {block for block, _ in places}}
        return [rank for rank, (block, bit) in zip(ranks, places) if not present[block] >> bit & 1]

    def _statement_of(self, rank: int) -> str:
        return str(self._store.get(f"{self._prefix}/rank/{rank}").decode())

    def _read(self, counter: str) -> int:
        return int(self._store.add(f"{self._prefix}/{counter}", 0))
