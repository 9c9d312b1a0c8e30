"""The ranks of the job, as they wait for and serve one another.

Between two updates the shards do not change and sums commute, so any rank can serve any peer at any time.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from typing import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from .....errors import PeerError
from .....peers.job import PerDefaultGroup
from .....views.parameter import Model, Param
from .....views.stage3 import Stage3
from . import PATCH, serving
from .callers import Callers
from .channel import Channel
from .history import MODEL_COLLECTIVE_ADVICE, SubgroupCalls, SumHistory, compare_clears, compare_subgroup_calls
from .intents import GATHERS, Intent, Kind, by_rank, decide

Receive = Callable[[Param], None]  # is given each parameter that the peers have served
_ADVICE = "Ranks may run different modules, but must take the same steps and call the same collectives."
_FAILURES = (Exception, KeyboardInterrupt)


class _Thread(threading.local):
    has_turn = False


_thread = _Thread()


class Team:
    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.params: weakref.WeakValueDictionary[int, Param] = weakref.WeakValueDictionary()
        self.sums: weakref.WeakKeyDictionary[Stage3, SumHistory] = weakref.WeakKeyDictionary()
        self.callers, self.subgroup_calls = Callers(), SubgroupCalls()
        names: dict[int, str] = {}
        self._names, self._engines = names, 0
        self.channel = Channel(device, lambda intent: intent.in_words(names))
        self._lock, self._process = threading.RLock(), os.getpid()
        atexit.register(_leave_at_exit, weakref.ref(self))

    def add(self, model: Model, optimizer: Stage3 | None) -> None:
        """All ranks build their engines in the same order."""
        self._engines += 1
        suffix = f" of engine {self._engines}" if self._engines > 1 else ""
        for name, param in model.named_parameters():
            self.params[param.ds_id], self._names[param.ds_id] = param, name + suffix
        self.callers.add(model, suffix)
        if optimizer is not None:
            self.sums[optimizer] = SumHistory(self._engines)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep other threads out of a round and the collectives that it allows. Those start no round of their own."""
        with self._lock:
            before, _thread.has_turn = _thread.has_turn, True
            try:
                yield
            finally:
                _thread.has_turn = before

    def fetch(self, kind: Kind, params: Sequence[Param], receive: Receive, detail: str = "") -> None:
        """Serve until this rank has all of `params`, or all ranks lack the same ones, which DeepSpeed then gathers."""
        while ids := [param.ds_id for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE]:
            intent = Intent(kind, ids, detail=detail)
            if (everyone := self.channel.exchange(intent)) is None:
                return
            self._settle(intent, everyone, receive)

    def wait_for(self, intent: Intent) -> bool:
        """Serve until all ranks have this intent, which gives True, or until it has been dealt with."""
        while (everyone := self.channel.exchange(intent)) is not None:
            if self._settle(intent, everyone):
                return False
        if intent.kind not in (Kind.REDUCE, Kind.MODEL_COLLECTIVE):
            self.callers.restart_count()
        return True

    def leave(self) -> None:
        """The last round. A rank that has failed must end at once, and any error here is for the others to raise."""
        has_failed = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if self.channel.is_open and os.getpid() == self._process and not isinstance(has_failed, _FAILURES):
            with contextlib.suppress(RuntimeError), self.turn():
                self.wait_for(Intent(Kind.EXIT))
        self.channel.close()

    def _settle(self, own: Intent, everyone: list[Intent], receive: Receive = lambda param: None) -> bool:
        """Do what `decide` rules for this round. Returns whether this rank's wait is over."""
        if (decision := decide(everyone)) is None:
            PATCH.acted()
            words = by_rank({rank: intent.in_words(self._names) for rank, intent in enumerate(everyone)})
            is_in_model = any(intent.kind == Kind.MODEL_COLLECTIVE for intent in everyone)
            raise PeerError(
                f"ZeRO-3 ranks cannot go on: {words}. {MODEL_COLLECTIVE_ADVICE if is_in_model else _ADVICE}"
            )
        service, is_done = decision.service, self.rank in decision.done
        if service is not None:
            PATCH.acted()
            with torch.inference_mode(False), torch.no_grad():
                if service.kind == Kind.REDUCE:
                    self._reduce(service, own.ids if is_done else ())
                else:
                    wanted = set(own.ids if own.kind in GATHERS else ())
                    for param in serving.gather(self._params_of(service), wanted):
                        receive(param)
        elif len(decision.done) == self.size:  # a step, with different notes
            cleared_after, subgroup_calls = zip(*(intent.notes for intent in everyone))
            compare_clears(cleared_after)
            compare_subgroup_calls(subgroup_calls)
            self.callers.restart_count()
        return is_done

    def _reduce(self, service: Intent, own: Sequence[int]) -> None:
        optimizer = next((each for each, sums in self.sums.items() if sums.number == service.optimizer), None)
        if optimizer is None:
            raise self._freed_too_early(service)
        dtype = getattr(torch, service.detail)
        serving.reduce(optimizer, self._params_of(service), dtype, set(own))
        self.sums[optimizer].reductions += 1
        self.sums[optimizer].has_served_since_pass = True

    def _params_of(self, service: Intent) -> list[Param]:
        try:
            return [self.params[number] for number in sorted(set(service.ids))]
        except KeyError:
            raise self._freed_too_early(service) from None

    def _freed_too_early(self, service: Intent) -> PeerError:
        return PeerError(
            f"a peer {service.in_words(self._names)}, but rank {self.rank} has already freed that engine. "
            "Call torch.distributed.barrier() before you let go of a ZeRO-3 engine."
        )


_teams: PerDefaultGroup[list[Team]] = PerDefaultGroup(list)


def start_team(device: torch.device) -> Team:
    """The job's team. The first call creates it, and all ranks must make that call together."""
    if not _teams():
        _teams().append(Team(device))
    return _teams()[0]


def current_team() -> Team | None:
    teams = _teams() if dist.is_initialized() else ()
    return teams[0] if teams else None


def free_team() -> Team | None:
    """None if the job has no team, or if a round has already allowed what this thread is doing."""
    return None if _thread.has_turn else current_team()


def _leave_at_exit(reference: weakref.ref[Team]) -> None:
    if (team := reference()) is not None and team is free_team():
        team.leave()
