"""Private gloo groups beside the job's own backend, or the ranks' common knowledge that there can be none.

gloo binds to whatever the host's name resolves to, and waits for many minutes on a peer that it cannot reach. So it is
given an address that the ranks have tried.
"""

from __future__ import annotations

import datetime
import os
import weakref
from typing import Any, Sequence

import torch.distributed as dist

from .agreement import time_limit
from .job import is_dry_run, job_store, job_timeout
from .meeting import Meeting, Way

# By id. Held here so that a forked child, such as a data loader's, cannot free groups whose threads it does not have.
_open_groups: dict[int, list[Any]] = {}


def _release(groups: list[Any], owner: int) -> None:
    if os.getpid() == owner:
        _open_groups.pop(id(groups)).clear()


class Connection:
    """`groups` is empty, on every rank, if gloo cannot connect. `store` has keys that only these ranks share.
    The groups end with `close()`, or with this object.

    The groups are not registered with torch. Its `new_group` involves every rank of the job, and its names for later
    groups would depend on when a rank freed these.
    """

    def __init__(self, store: Any, groups: list[Any]) -> None:
        self.store, self.groups = store, groups
        _open_groups[id(groups)] = groups
        self.close = weakref.finalize(self, _release, groups, os.getpid())


def connect(subject: str, ranks: Sequence[int], count: int = 1) -> Connection:
    """All of `ranks`, and no others, must call it at the same point. A rank's number in the groups is its index.

    The groups wait as long as the job's default group does.
    """
    if is_dry_run():
        return Connection(job_store(), [])
    meeting = Meeting(subject, ranks)
    way = meeting.first_way_that_works()
    device = way and _device_that_starts(meeting, way)
    if device is None:
        meeting.say_that_it_failed()
        return Connection(meeting.store, [])
    groups = [_group(meeting, f"group {number}", device, job_timeout()) for number in range(count)]
    meeting.all_say(True)  # or a rank could close its groups while a peer is still connecting to them
    return Connection(meeting.store, groups)


def _device_that_starts(meeting: Meeting, way: Way) -> Any:
    """Tries the device in a throwaway group, since a group keeps its timeout and a short one could end a job."""
    device = trial = None
    with meeting.noting_problems():
        create = dist.ProcessGroupGloo.create_device
        device = create(interface=way.interface) if way.interface else create(hostname=way.address)
    if not meeting.all_say(device is not None):
        return None
    with meeting.noting_problems():
        trial = _group(meeting, "trial", device, datetime.timedelta(seconds=time_limit()))
    return device if meeting.all_say(trial is not None) else None


def _group(meeting: Meeting, name: str, device: Any, timeout: datetime.timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return dist.ProcessGroupGloo(dist.PrefixStore(name, meeting.store), meeting.index, len(meeting.ranks), options)
