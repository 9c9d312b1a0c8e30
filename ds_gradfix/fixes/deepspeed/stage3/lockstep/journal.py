"""Compare the collectives that ZeRO-3 ranks are about to run.

Each rank keeps a journal of them. While DeepSpeed has no recorded order of modules, the ranks compare before every
collective. Once it has one, a rank that follows it is known to be right, so they compare only before each update.
"""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.debug import debug_module2name

from .....errors import PeerError
from .....views.stage3 import Coordinator
from ...zero._collectives import least_over_ranks, same_on_all_ranks
from ...zero.names import listed
from . import PATCH
from .departures import Departures

_ACTIONS = ("has nothing more to send", "gathers", "reduces the gradients of", "starts a forward pass", "takes a step")
_NOTHING, GATHER, REDUCE, PASS, STEP = range(len(_ACTIONS))
_WAY_OUT = (
    'ZeRO-3 needs every rank to run the same modules in the same order, unless you add "gradfix": {"enable": '
    '["zero-stage3-diverging-ranks"]} to the DeepSpeed config. Or run each branch on every rank, on a dummy '
    "input if need be, and add its output times zero; or use ZeRO stage 2; or pass the module that branches to "
    "deepspeed.utils.set_z3_leaf_modules."
)
# A job whose order never settles must not wait for its peers at every module for ever.
_CHECKS_PER_JOB, _CHECKS_PER_DEPARTURE = 10_000, 100
_LONE_GATHERS_PER_JOB = 200
_LONGEST_JOURNAL = 100_000
_DESCRIPTION_BYTES = 400

Entry = Tuple[int, ...]  # an action, then the `ds_id` of each parameter


def diverged(how: str) -> PeerError:
    PATCH.acted()
    return PeerError(f"ZeRO-3 ranks have diverged: {how}. {_WAY_OUT}")


def _from_each_rank(text: str, group: Any) -> list[str]:
    encoded = text.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
    ours = torch.tensor(list(encoded), dtype=torch.uint8, device=get_accelerator().current_device_name())
    everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, ours, group)
    return [bytes(theirs.tolist()).decode(errors="replace").rstrip() for theirs in everyone]


class Lockstep:
    """One for each set of data-parallel ranks, which all the ZeRO-3 models on those ranks share."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.names: dict[int, str] = {}
        self._ranks, self._departures = ranks, Departures(PATCH.id, ranks)
        self._journal: list[Entry] = []
        self._departure: tuple[str, int, str] | None = None  # the module, its position, and the one that was recorded
        self._digest = 0  # tuples of integers hash alike in every process
        self._checks_left, self._lone_gathers_left = _CHECKS_PER_JOB, _LONE_GATHERS_PER_JOB

    def note_departure(self, module: torch.nn.Module, position: int, recorded: Sequence[Any]) -> None:
        """The peers hear of a departure only at the next collective: one rank alone may call modules that need none."""
        before = _describe_module(recorded[position]) if position < len(recorded) else "nothing"
        self._departure = self._departure or (_describe_module(module), position, before)

    def _confirm_departure(self, group: Any) -> None:
        departure, self._departure = self._departure, None
        if departure is None or self._checks_left <= 0:
            return
        self._checks_left -= _CHECKS_PER_DEPARTURE
        get_accelerator().synchronize()
        ours, position, before = departure
        if not self._departures.depart(f"{ours} at position {position}", group):
            raise diverged(
                f"rank {dist.get_rank()} runs {ours} where earlier passes ran {before}, and not every rank does so"
            )

    def confirm_lone_gather(self, number: int, group: Any) -> None:
        """No recorded order foretells the gather of a single parameter, so the ranks confirm each as a departure."""
        self._confirm_departure(group)
        if self._lone_gathers_left <= 0:
            return
        self._lone_gathers_left -= 1
        get_accelerator().synchronize()
        name = self.names.get(number, f"parameter {number}")
        if not self._departures.depart(f"the code that reads {name}", group):
            raise diverged(f"rank {dist.get_rank()} gathers {name} on its own, and not every rank does so")

    def note(self, entry: Entry, coordinator: Coordinator | None, group: Any) -> None:
        """Without a coordinator, the ranks compare whether or not the order is recorded."""
        if self._departure is not None:
            self._confirm_departure(group)
        self._departures.collectives += 1
        self._digest = hash((self._digest, entry)) >> 1
        if len(self._journal) < _LONGEST_JOURNAL:
            self._journal.append(entry)
        if coordinator is not None:
            if coordinator.is_complete_trace() or self._checks_left <= 0:
                return
            self._checks_left -= 1
        journal, digest, self._journal, self._digest = self._journal, self._digest, [], 0
        if not same_on_all_ranks([digest], group)[0]:
            raise diverged(self._first_difference(journal, group))
        self._departures.confirmed = self._departures.collectives

    def _first_difference(self, journal: list[Entry], group: Any) -> str:
        longest = -least_over_ranks([-len(journal)], group)[0]
        journal = journal + [(_NOTHING,)] * (longest - len(journal))
        same = same_on_all_ranks([hash(entry) >> 1 for entry in journal], group)
        if all(same):
            return "they have gathered or reduced different parameters since the last step"
        action, *numbers = journal[same.index(False)]
        # What all the ranks have in common would crowd out the names that matter.
        known = range(-least_over_ranks([-max(numbers, default=0)], group)[0] + 1)
        ours = set(numbers)
        common = least_over_ranks([int(number in ours) for number in known], group)
        telling = [number for number in numbers if not common[number]]
        names = listed([self.names.get(number, f"parameter {number}") for number in telling or numbers])
        said = _from_each_rank(f"{_ACTIONS[action]} {'only ' * bool(numbers and not telling)}{names}", group)
        other = next((index for index, text in enumerate(said) if text != said[0]), None)
        if other is None:
            return f"every rank {said[0]}, in another order"
        return f"rank {self._ranks[0]} {said[0]}, but rank {self._ranks[other]} {said[other]}"


def _describe_module(module: torch.nn.Module) -> str:
    name = debug_module2name(module)
    return type(module).__name__ if name in ("", "unknown") else f"{name} ({type(module).__name__})"
