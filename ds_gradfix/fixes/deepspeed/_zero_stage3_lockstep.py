"""Compare the collectives that ZeRO-3 ranks are about to run.

Each rank keeps a journal of them. While DeepSpeed has no recorded order of modules, the ranks compare before every
collective. Once it has one, a rank that follows it is known to be right, so they compare only before each update.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Tuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils.debug import debug_module2name

from ...errors import PeerError
from ...peers.agreement import Agreement
from ...peers.job import PerDefaultGroup
from ._zero import least_over_ranks, listed, ranks_in, stage3_bucket
from ._zero_stage3_departures import Departures

_PATCH_ID, _PROTOCOL = "zero-stage3-lockstep", "2"
_MEMBER = "_gradfix_lockstep"
_ACTIONS = ("has nothing more to send", "gathers", "reduces the gradients of", "starts a forward pass", "takes a step")
_NOTHING, _GATHER, _REDUCE, _PASS, _STEP = range(len(_ACTIONS))
_WAY_OUT = (
    "ZeRO-3 needs every rank to run the same modules in the same order. Run each branch on every rank, on a dummy "
    "input if need be, and add its output times zero; or use ZeRO stage 2; or pass the module that branches to "
    "deepspeed.utils.set_z3_leaf_modules, which is safe only if that module is called itself, its input requires a "
    "gradient, and it returns a tensor or a tuple of tensors, not a dict."
)
# A job whose order never settles must not wait for its peers at every module for ever.
_CHECKS_PER_JOB, _CHECKS_PER_DEPARTURE = 10_000, 100
_LONGEST_JOURNAL = 100_000
_DESCRIPTION_BYTES = 400

Entry = Tuple[int, ...]  # an action, then the `ds_id` of each parameter


def _all_same(values: list[int], group: Any) -> list[bool]:
    least = least_over_ranks([*values, *(-value for value in values)], group)
    return [low == -negated_high for low, negated_high in zip(least, least[len(values) :])]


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
        self._ranks, self._departures = ranks, Departures(_PATCH_ID, ranks)
        self._journal: list[Entry] = []
        self._digest = 0  # tuples of integers hash alike in every process
        self._checks_left = _CHECKS_PER_JOB

    def confirm_departure(self, module: Any, position: int, recorded: Any, group: Any) -> None:
        if self._checks_left <= 0:
            return
        self._checks_left -= _CHECKS_PER_DEPARTURE
        get_accelerator().synchronize()
        ours = _describe_module(module)
        if not self._departures.depart(f"{ours} at position {position}", group):
            before = _describe_module(recorded[position]) if position < len(recorded) else "nothing"
            raise PeerError(
                f"ZeRO-3 ranks have diverged: rank {dist.get_rank()} runs {ours} where earlier passes ran {before}, "
                f"and not every rank does so. {_WAY_OUT}"
            )

    def note(self, entry: Entry, coordinator: Any, group: Any) -> None:
        """Without a coordinator, the ranks compare whether or not the order is recorded."""
        self._departures.collectives += 1
        self._digest = hash((self._digest, entry)) >> 1
        if len(self._journal) < _LONGEST_JOURNAL:
            self._journal.append(entry)
        if coordinator is not None:
            if coordinator.is_complete_trace() or self._checks_left <= 0:
                return
            self._checks_left -= 1
        journal, digest, self._journal, self._digest = self._journal, self._digest, [], 0
        if not _all_same([digest], group)[0]:
            raise PeerError(f"ZeRO-3 ranks have diverged: {self._first_difference(journal, group)}. {_WAY_OUT}")
        self._departures.confirmed = self._departures.collectives

    def _first_difference(self, journal: list[Entry], group: Any) -> str:
        longest = -least_over_ranks([-len(journal)], group)[0]
        journal = journal + [(_NOTHING,)] * (longest - len(journal))
        same = _all_same([hash(entry) >> 1 for entry in journal], group)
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


class _Member(NamedTuple):
    lockstep: Lockstep
    group: Any


_confirmed: PerDefaultGroup[dict[tuple[int, ...], Lockstep]] = PerDefaultGroup(dict)


def confirm_peers(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Tensor-parallel ranks hold other shards, so only the ranks that share parameters are compared."""
    group = kwargs.get("dp_process_group")
    ranks = ranks_in(group)
    if len(ranks) == 1:
        original(optimizer, *args, **kwargs)
        return
    lockstep, agreement = _confirmed().get(ranks) or Lockstep(ranks), Agreement(_PATCH_ID, _PROTOCOL, ranks)
    original(optimizer, *args, **kwargs)  # holds barriers
    agreement.check()
    _confirmed()[ranks] = lockstep
    lockstep.names.update({param.ds_id: name for name, param in optimizer.module.named_parameters()})
    for owner in (optimizer, _coordinator_of(optimizer)):
        setattr(owner, _MEMBER, _Member(lockstep, group))


def before_gather(original: Callable[..., Any], coordinator: Any, params: Any, *args: Any) -> Any:
    if _MEMBER not in coordinator.__dict__ and params:  # a model without an optimizer, such as a reference model
        group = next(iter(params)).ds_process_group
        lockstep = _confirmed().get(ranks_in(group))
        setattr(coordinator, _MEMBER, lockstep and _Member(lockstep, group))
    if member := coordinator.__dict__.get(_MEMBER):
        absent = sorted([param.ds_id for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE])
        if absent:
            member.lockstep.note((_GATHER, *absent), coordinator, member.group)
    return original(coordinator, params, *args)


def before_reduce(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    member = optimizer.__dict__.get(_MEMBER)
    if member and (numbers := [param.ds_id for param in stage3_bucket(optimizer, args)]):
        sorts = optimizer.reduce_scatter or not optimizer.contiguous_gradients
        entry = (_REDUCE, *(sorted(numbers) if sorts else numbers))
        member.lockstep.note(entry, _coordinator_of(optimizer), member.group)
    return original(optimizer, *args, **kwargs)


def before_pass(original: Callable[..., Any], coordinator: Any) -> Any:
    member = coordinator.__dict__.get(_MEMBER)
    if member and not coordinator.is_complete_trace():  # only then does it hold collectives
        member.lockstep.note((_PASS,), coordinator, member.group)
    return original(coordinator)


def before_step(original: Callable[..., Any], optimizer: Any) -> Any:
    if member := optimizer.__dict__.get(_MEMBER):
        member.lockstep.note((_STEP,), None, member.group)
    return original(optimizer)


def before_module(original: Callable[..., Any], coordinator: Any, sub_module: Any) -> Any:
    member = coordinator.__dict__.get(_MEMBER)
    if member and coordinator.is_complete_trace():
        position = coordinator._PartitionedParameterCoordinator__step_id
        recorded = coordinator._PartitionedParameterCoordinator__submodule_order
        if position >= len(recorded) or recorded[position] is not sub_module:
            member.lockstep.confirm_departure(sub_module, position, recorded, member.group)
    return original(coordinator, sub_module)


def _coordinator_of(optimizer: Any) -> Any:
    offload = optimizer.parameter_offload
    return getattr(offload, "param_coordinator", None) or offload.get_param_coordinator(training=True)


def _describe_module(module: Any) -> str:
    name = debug_module2name(module)
    return type(module).__name__ if name in ("", "unknown") else f"{name} ({type(module).__name__})"
