"""Find an address at which some ranks can reach one another, or agree that there is none.

That NCCL works says nothing of other sockets, so the ranks try each address first, and agree on the outcome.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterator, NamedTuple, Sequence

import torch.distributed as dist

from ..log import is_first_to_say, say
from . import routes
from .agreement import Agreement, time_limit
from .job import job_store

_KNOCK_SECONDS = 3.0  # long enough for a lost packet to be sent again


class Way(NamedTuple):
    address: str
    interface: str = ""


class Meeting:
    """All of `ranks`, and no others, must create theirs and call its methods at the same points."""

    def __init__(self, subject: str, ranks: Sequence[int]) -> None:
        self._subject, self.ranks = subject, list(ranks)
        self.index = self.ranks.index(dist.get_rank())
        self._route = routes.address_towards(routes.master_host(job_store()))
        is_outward = routes.leaves_this_host(self._route)
        everyone = self._agree("outward" if is_outward else "inward")
        self.store = everyone.private_store()
        if is_outward:
            self.store.set("outward", self._route)
        elif everyone.anyone_said("outward"):  # on the master node, its own name often resolves to the loopback
            self._route = routes.address_towards(self.store.get("outward").decode())

    def first_way_that_works(self) -> Way | None:
        for number, way in enumerate(self._ways()):
            with contextlib.ExitStack() as listening:
                if self.all_say(self._reaches_the_next_rank(way, f"way {number}", listening)):
                    return way
        return None

    def all_say(self, yes: bool) -> bool:
        return not self._agree("yes" if yes else "no").anyone_said("no")

    @contextlib.contextmanager
    def noting_problems(self, where: str = "") -> Iterator[None]:
        """Swallows an error and posts it. Only the first is kept, since it is about the preferred address."""
        try:
            yield
        except (OSError, RuntimeError, AttributeError) as error:  # torch can be built without gloo
            self.store.compare_set("problem", "", f"rank {dist.get_rank()}{where}: {error!s:.200}")

    def say_that_it_failed(self) -> None:
        if is_first_to_say(f"no connection/{self._subject}"):
            problem = self.store.compare_set("problem", "", "they have no address").decode()
            say(
                f"{self._subject}: the ranks' hosts cannot connect ({problem}). The job's own process group is used "
                "instead, which gives the same results and makes the host wait for the GPU. For full speed, name a "
                "network interface that reaches the other nodes in GLOO_SOCKET_IFNAME."
            )

    def _ways(self) -> list[Way]:
        """The addresses to try, best first. Every rank has equally many, since they agree on each in turn."""
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        found = [Way(self._route), Way(routes.address_of_host_name())]
        return [Way(routes.address_of_interface(interface), interface), *found] if interface else [*found, Way("")]

    def _reaches_the_next_rank(self, way: Way, key: str, listening: contextlib.ExitStack) -> bool:
        """Each rank tries only the next one, which is enough: the ring of all ranks crosses every host."""
        place = "-"
        with self.noting_problems():
            if way.address:
                place = f"{way.address} {listening.enter_context(routes.listen(way.address)).getsockname()[1]}"
        self.store.set(f"{key}/{self.index}", place)
        following = (self.index + 1) % len(self.ranks)
        address, _, port = self.store.get(f"{key}/{following}").decode().partition(" ")
        with self.noting_problems(f" to rank {self.ranks[following]} at {address}"):
            if port:
                routes.knock(address, int(port), min(_KNOCK_SECONDS, time_limit()))
                return True
        return False

    def _agree(self, statement: str) -> Agreement:
        return Agreement(f"{self._subject} (connection)", statement, self.ranks).wait("connect to its peers")
