"""One round: every rank says on the host what it waits for."""

from __future__ import annotations

import array
import hashlib
import json
import time
from typing import Callable

import torch

from .....errors import PeerError
from .....log import is_first_to_say, say
from .....peers import tree
from .....peers.agreement import time_limit
from .....peers.hosts import HostGroup
from .....peers.job import job_timeout
from . import PATCH
from .intents import Intent
from .whereabouts import Whereabouts

_SECONDS_BEFORE_NOTICE = 30.0
_CHECKS_PER_TIMEOUT = 5
_WORD = 8  # bytes
_HINT = (
    "A rank serves its peers only in ZeRO-3's own calls and in torch.distributed's collectives over the whole job, so "
    "call torch.distributed.barrier() before any other wait for them."
)


class Channel:
    """All ranks create it together."""

    def __init__(self, device: torch.device, in_words: Callable[[Intent], str]) -> None:
        self._tree, store = tree.connect(PATCH.id)
        self._device, self._whereabouts = device, Whereabouts(store, in_words)
        self.is_open = True

    @property
    def rounds(self) -> int:
        return self._whereabouts.rounds

    def exchange(self, intent: Intent) -> list[Intent] | None:
        """What each rank waits for, or None if all wait for the same."""
        if not self.is_open:
            raise PeerError("the ZeRO-3 ranks have lost one another in an earlier error, and cannot go on")
        text, wait = json.dumps(intent), _Wait(self._whereabouts)
        self._whereabouts.intent = intent
        try:
            texts = self._tree.exchange(text, wait.look) if self._tree else _on_the_jobs_group(text, self._device)
        except OSError as error:
            words = self._whereabouts.of_all().words
            self.close()
            cause = error if isinstance(error, TimeoutError) else "a peer has closed its connection"
            raise PeerError(
                f"ZeRO-3 ranks have waited {wait.seconds():.0f} s for one another, and {cause}: {words}. {_HINT}"
            ) from None
        except BaseException:  # such as Ctrl-C; half a round would garble the next
            self.close()
            raise
        self._whereabouts.intent = None
        self._whereabouts.rounds += 1
        return None if texts is None else [Intent(*json.loads(theirs)) for theirs in texts]

    def close(self) -> None:
        self.is_open = False
        self._whereabouts.watchdog.stop()
        if self._tree is not None:
            self._tree.close()


class _Wait:
    """One wait for the peers. It times out with the job's process group, or sooner if no rank can go on."""

    def __init__(self, whereabouts: Whereabouts) -> None:
        self._whereabouts, self._started = whereabouts, time.monotonic()
        self._notices = self._checks = 0

    def seconds(self) -> float:
        return time.monotonic() - self._started

    def look(self) -> None:
        limit = self._whereabouts.limit = job_timeout().total_seconds()  # a script may have changed it
        if self.seconds() >= limit:
            raise TimeoutError("that is the timeout of the process group")
        if (checks := int(self.seconds() / limit * _CHECKS_PER_TIMEOUT)) > self._checks:
            self._checks = checks
            if self._whereabouts.of_all().is_deadlock:
                raise TimeoutError("none can go on")
        if self.seconds() >= (notice := time_limit(_SECONDS_BEFORE_NOTICE) * 4**self._notices):
            self._notices += 1
            if is_first_to_say(f"{PATCH.id}/{self._whereabouts.rounds}/{self._notices}"):
                say(
                    f"{PATCH.id}: ranks have waited {notice:g} s, and will wait up to {limit:g} s, the timeout of the "
                    f"process group: {self._whereabouts.of_all().words}"
                )


def _on_the_jobs_group(text: str, device: torch.device) -> list[str] | None:
    """A round without the hosts' sockets. It is safe because the group's other collectives each follow a round."""
    hosts, encoded = HostGroup(None, device), text.encode()
    digest = int.from_bytes(hashlib.sha256(encoded).digest()[: _WORD - 1], "little")
    least, negated_most, negated_length = hosts.least([digest, -digest, -len(encoded)])
    if least == -negated_most:
        return None
    words = array.array("q", encoded.ljust(-(negated_length // _WORD) * _WORD))
    return [array.array("q", row).tobytes().decode() for row in hosts.gather(words.tolist())]
