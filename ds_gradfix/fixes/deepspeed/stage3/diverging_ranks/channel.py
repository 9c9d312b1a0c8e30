"""One round: every rank says on the host what it waits for."""

from __future__ import annotations

import array
import contextlib
import datetime
import hashlib
import json
import time
from typing import Any, Callable

import torch
import torch.distributed as dist

from .....errors import PeerError
from .....log import is_first_to_say, say
from .....peers import gloo
from .....peers.agreement import time_limit
from .....peers.hosts import HostGroup, integers
from .....peers.job import job_timeout, ranks_of
from . import PATCH
from .intents import Intent
from .whereabouts import Whereabouts

_SECONDS_BEFORE_NOTICE = 30.0
_LOOKS_PER_TIMEOUT = 5
_WORD = 8  # bytes
_HINT = (
    "A rank serves its peers only in ZeRO-3's own calls and in torch.distributed's collectives over the whole job, so "
    "call torch.distributed.barrier() before any other wait for them."
)


class Channel:
    """All ranks create it together. Its group is its own, so that no collective of the job can pair with a round."""

    def __init__(self, device: torch.device, in_words: Callable[[Intent], str]) -> None:
        self._connection = gloo.connect(PATCH.id, ranks_of(None))
        self._hosts = HostGroup(None, device, self._connection)
        self._whereabouts = Whereabouts(self._connection.store, in_words)
        self.is_open = True

    @property
    def rounds(self) -> int:
        return self._whereabouts.rounds

    def exchange(self, intent: Intent) -> list[Intent] | None:
        """What each rank waits for, or None if all wait for the same."""
        if not self.is_open:
            raise PeerError("the ZeRO-3 ranks have lost one another in an earlier error, and cannot go on")
        text = json.dumps(intent).encode()
        digest = int.from_bytes(hashlib.sha256(text).digest()[: _WORD - 1], "little")
        self._whereabouts.intent = intent
        least, negated_most, negated_length = self._least([digest, -digest, -len(text)])
        self._whereabouts.intent = None
        self._whereabouts.rounds += 1
        if least == -negated_most:
            return None
        words = array.array("q", text.ljust(-(negated_length // _WORD) * _WORD))
        return [Intent(*json.loads(array.array("q", row).tobytes())) for row in self._hosts.gather(words.tolist())]

    def close(self) -> None:
        self.is_open = False
        self._whereabouts.stop()

    def _least(self, values: list[int]) -> list[int]:
        if not self._connection.groups:  # on the job's own group, which keeps the time
            return self._hosts.least(values)
        tensor, options = integers(values, "cpu"), dist.distributed_c10d.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MIN, job_timeout()  # a script may have changed it
        self._whereabouts.limit = options.timeout.total_seconds()
        started = time.monotonic()
        try:
            self._wait(self._connection.groups[0].allreduce([tensor], options), started)
        except RuntimeError as error:
            self.close()
            raise PeerError(
                f"ZeRO-3 ranks have waited {time.monotonic() - started:.0f} s for one another, and cannot go on: "
                f"{self._whereabouts.of_all().words}. {_HINT}"
            ) from error
        return tensor.tolist()

    def _wait(self, work: Any, started: float) -> None:
        """gloo ends the wait at the job's timeout. We end it earlier only if no rank is running."""
        limit = self._whereabouts.limit
        notice, look = time_limit(_SECONDS_BEFORE_NOTICE), limit / _LOOKS_PER_TIMEOUT
        while not _ends_within(work, started + min(notice, look) - time.monotonic()):
            if notice < look:
                if is_first_to_say(f"{PATCH.id}/{self.rounds}/{notice}"):
                    say(
                        f"{PATCH.id}: ranks have waited {notice:g} s, and will wait up to {limit:g} s, the "
                        f"timeout of the process group: {self._whereabouts.of_all().words}"
                    )
                notice *= 4
            elif self._whereabouts.of_all().is_deadlock:
                self._hang_up()
                break
            else:
                look += limit / _LOOKS_PER_TIMEOUT
        work.wait()

    def _hang_up(self) -> None:
        """Fail the open round on every rank, or it would keep the process alive until the timeout.

        gloo has no call for that, but closes its connections when a receive times out.
        """
        peer = (dist.get_rank() + 1) % dist.get_world_size()
        with contextlib.suppress(RuntimeError):
            self._connection.groups[0].recv([integers([0], "cpu")], peer, 0).wait(datetime.timedelta(milliseconds=1))


def _ends_within(work: Any, seconds: float) -> bool:
    with contextlib.suppress(RuntimeError):  # the work itself goes on, or keeps its error for the next wait
        work.wait(datetime.timedelta(seconds=max(seconds, 0.001)))
    return bool(work.is_completed())
