"""Private gloo groups beside the job's own backend, or the ranks' common knowledge that there can be none.

That NCCL works says nothing of gloo, which binds to whatever the host's name resolves to, and waits for many minutes
on a peer that it cannot reach. So the ranks try addresses with plain sockets first, and agree on each outcome.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import weakref
from typing import Any, Iterator, NamedTuple, Sequence

import torch.distributed as dist

from ..log import is_first_to_say, say
from . import routes
from .agreement import Agreement, time_limit
from .job import job_timeout

_KNOCK_SECONDS = 3.0  # long enough for a lost packet to be sent again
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


def connect(subject: str, ranks: Sequence[int], count: int = 1, group: Any = None) -> Connection:
    """All of `ranks`, and no others, must call it at the same point. A rank's number in the groups is its index.

    The groups wait as long as the job's default group, or `group`, does.
    """
    meeting = _Meeting(subject, ranks)
    device = meeting.reachable_device()
    if device is not None and meeting.gloo_starts_on(device):
        timeout = job_timeout(group)
        return Connection(meeting.store, [meeting.group(f"group {n}", device, timeout) for n in range(count)])
    if is_first_to_say(f"no gloo/{subject}"):
        say(
            f"{subject}: gloo cannot connect the ranks ({meeting.problem()}). The job's own process group is used "
            "instead, which gives the same results and makes the host wait for the GPU. For full speed, name a "
            "network interface that reaches the other nodes in GLOO_SOCKET_IFNAME."
        )
    return Connection(meeting.store, [])


def reachable_address(subject: str, ranks: Sequence[int]) -> tuple[str, Any]:
    """For plain sockets: this rank's address, or nothing on every rank, and a store. Call it as you would `connect`."""
    meeting = _Meeting(subject, ranks)
    return meeting.reachable_address(), meeting.store


class _Way(NamedTuple):
    address: str
    interface: str = ""


class _Meeting:
    def __init__(self, subject: str, ranks: Sequence[int]) -> None:
        self._subject, self._ranks = f"{subject} (connection)", list(ranks)
        self._address = ""  # of the way that has worked
        self._index = self._ranks.index(dist.get_rank())
        self._route = routes.address_towards(routes.master_host(dist.distributed_c10d._get_default_store()))
        is_outward = routes.leaves_this_host(self._route)
        everyone = self._agree("outward" if is_outward else "inward")
        self.store = everyone.private_store()
        if is_outward:
            self.store.set("outward", self._route)
        elif everyone.anyone_said("outward"):  # on the master node, its own name often resolves to the loopback
            self._route = routes.address_towards(self.store.get("outward").decode())

    def reachable_device(self) -> Any:
        for number, way in enumerate(self._ways()):
            with contextlib.ExitStack() as listening:
                device = self._try(way, f"way {number}", listening)
                if self._all_say(device is not None):
                    self._address = way.address
                    return device
        return None

    def reachable_address(self) -> str:
        self.reachable_device()
        return self._address if self._all_say(bool(self._address)) else ""

    def gloo_starts_on(self, device: Any) -> bool:
        """On trial, since a group keeps the timeout that it was made with, and ours must end no running job."""
        trial = None
        with self._noting_problems():
            trial = self.group("trial", device, datetime.timedelta(seconds=time_limit()))
        return self._all_say(trial is not None)

    def group(self, name: str, device: Any, timeout: datetime.timedelta) -> Any:
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [device], timeout
        return dist.ProcessGroupGloo(dist.PrefixStore(name, self.store), self._index, len(self._ranks), options)

    def problem(self) -> str:
        return str(self.store.compare_set("problem", "", "no rank knows why").decode())

    def _ways(self) -> list[_Way]:
        """Equally many on every rank."""
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        found = [_Way(self._route), _Way(routes.address_of_host_name())]
        return [_Way(routes.address_of_interface(interface), interface), *found] if interface else [*found, _Way("")]

    def _try(self, way: _Way, key: str, listening: contextlib.ExitStack) -> Any:
        """gloo's device for it, unless this rank has none or cannot reach the next rank. A ring crosses every host."""
        device, place = None, "-"
        with self._noting_problems():
            if way.address:
                place = f"{way.address} {listening.enter_context(routes.listen(way.address)).getsockname()[1]}"
            if way.interface:
                device = dist.ProcessGroupGloo.create_device(interface=way.interface)
            elif way.address:
                device = dist.ProcessGroupGloo.create_device(hostname=way.address)
        self.store.set(f"{key}/{self._index}", place)
        following = (self._index + 1) % len(self._ranks)
        address, _, port = self.store.get(f"{key}/{following}").decode().partition(" ")
        with self._noting_problems(f" to rank {self._ranks[following]} at {address}"):
            if port and device is not None:
                routes.knock(address, int(port), min(_KNOCK_SECONDS, time_limit()))
            return device
        return None

    @contextlib.contextmanager
    def _noting_problems(self, where: str = "") -> Iterator[None]:
        """The first one stands, since it is about the address that was preferred."""
        try:
            yield
        except (OSError, RuntimeError, AttributeError) as error:  # torch can be built without gloo
            self.store.compare_set("problem", "", f"rank {dist.get_rank()}{where}: {error!s:.200}")

    def _all_say(self, yes: bool) -> bool:
        return not self._agree("yes" if yes else "no").anyone_said("no")

    def _agree(self, statement: str) -> Agreement:
        return Agreement(self._subject, statement, self._ranks).wait("connect to its peers")
