"""Compare the collectives that ZeRO-3 ranks are about to run.

Each rank keeps a journal of them. While DeepSpeed has no recorded order of modules, the ranks compare before every
collective. Once it has one, a rank that follows it is known to be right, so they compare only before each update.
"""

from __future__ import annotations

from typing import Any, Callable, Tuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils.debug import debug_module2name

from ...boundary.agreement import Agreement
from ...errors import PeerError
from ._zero import least_over_ranks, listed, stage3_bucket

_PATCH_ID, _PROTOCOL = "zero-stage3-lockstep", "1"
_ACTIONS = ("has nothing more to send", "gathers", "reduces the gradients of", "starts a forward pass", "takes a step")
_NOTHING, _GATHER, _REDUCE, _PASS, _STEP = range(len(_ACTIONS))
_WAY_OUT = (
    "ZeRO-3 needs every rank to run the same modules in the same order. Run each branch on every rank, on a dummy "
    "input if need be, and add its output times zero; or pass the module that branches to "
    "deepspeed.utils.set_z3_leaf_modules; or use ZeRO stage 2."
)
# A job whose order never settles must not wait for its peers at every module for ever.
_CHECKS_PER_JOB, _CHECKS_PER_DEPARTURE = 10_000, 100
_LONGEST_JOURNAL = 100_000
_WITHIN_PASS_SECONDS, _BETWEEN_PASSES_SECONDS = 30.0, 600.0
_DESCRIPTION_BYTES = 400

Entry = Tuple[int, ...]  # an action, then the `ds_id` of each parameter


def _all_same(values: list[int]) -> list[bool]:
    least = least_over_ranks([*values, *(-value for value in values)])
    return [low == -negated_high for low, negated_high in zip(least, least[len(values) :])]


def _from_each_rank(text: str) -> list[str]:
    encoded = text.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
    ours = torch.tensor(list(encoded), dtype=torch.uint8, device=get_accelerator().current_device_name())
    everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, ours)
    return [bytes(theirs.tolist()).decode(errors="replace").rstrip() for theirs in everyone]


class Lockstep:
    """One for the process, since all its ZeRO-3 models share the ranks. Idle until the peers have confirmed it."""

    def __init__(self) -> None:
        self._active = False
        self._names: dict[int, str] = {}
        self._journal: list[Entry] = []
        self._digest = 0  # tuples of integers hash alike in every process
        self._checks_left = _CHECKS_PER_JOB

    def confirm_peers(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        agreement = Agreement(_PATCH_ID, _PROTOCOL) if dist.get_world_size() > 1 else None
        original(optimizer, *args, **kwargs)  # holds barriers
        if agreement is not None:
            agreement.check()
            self._names.update({param.ds_id: name for name, param in optimizer.module.named_parameters()})
            self._active = True

    def before_gather(self, original: Callable[..., Any], coordinator: Any, params: Any, *args: Any) -> Any:
        if self._active:
            absent = sorted(param.ds_id for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE)
            if absent:
                self._note((_GATHER, *absent), coordinator)
        return original(coordinator, params, *args)

    def before_reduce(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._active and (numbers := [param.ds_id for param in stage3_bucket(optimizer, args)]):
            sorts = optimizer.reduce_scatter or not optimizer.contiguous_gradients
            self._note((_REDUCE, *(sorted(numbers) if sorts else numbers)), _coordinator_of(optimizer))
        return original(optimizer, *args, **kwargs)

    def before_pass(self, original: Callable[..., Any], coordinator: Any) -> Any:
        if self._active and not coordinator.is_complete_trace():  # only then does it hold collectives
            self._note((_PASS,), coordinator)
        return original(coordinator)

    def before_step(self, original: Callable[..., Any], optimizer: Any) -> Any:
        if self._active:
            self._note((_STEP,), None)
        return original(optimizer)

    def before_module(self, original: Callable[..., Any], coordinator: Any, sub_module: Any) -> Any:
        if not (self._active and coordinator.is_complete_trace() and self._checks_left > 0):
            return original(coordinator, sub_module)
        position = coordinator._PartitionedParameterCoordinator__step_id
        recorded = coordinator._PartitionedParameterCoordinator__submodule_order
        if position >= len(recorded) or recorded[position] is not sub_module:
            self._confirm_departure(sub_module, position, recorded)
        return original(coordinator, sub_module)

    def _confirm_departure(self, module: Any, position: int, recorded: Any) -> None:
        """Peers that keep to the recorded order are blocked in a collective, so this goes through the store."""
        self._checks_left -= _CHECKS_PER_DEPARTURE
        within_pass = 0 < position < len(recorded)
        get_accelerator().synchronize()
        ours = _describe_module(module)
        try:
            Agreement(_PATCH_ID, f"{ours} at position {position}").check(
                _WITHIN_PASS_SECONDS if within_pass else _BETWEEN_PASSES_SECONDS
            )
        except PeerError:
            before = _describe_module(recorded[position]) if position < len(recorded) else "nothing"
            raise PeerError(
                f"ZeRO-3 ranks have diverged: rank {dist.get_rank()} runs {ours} where earlier passes ran {before}, "
                f"and not every rank does so. {_WAY_OUT} If a rank is only slow, raise DS_GRADFIX_TIMEOUT."
            ) from None

    def _note(self, entry: Entry, coordinator: Any) -> None:
        self._digest = hash((self._digest, entry)) >> 1
        if len(self._journal) < _LONGEST_JOURNAL:
            self._journal.append(entry)
        if coordinator is not None:
            if coordinator.is_complete_trace() or self._checks_left <= 0:
                return
            self._checks_left -= 1
        journal, digest, self._journal, self._digest = self._journal, self._digest, [], 0
        if not _all_same([digest])[0]:
            raise PeerError(f"ZeRO-3 ranks have diverged: {self._first_difference(journal)}. {_WAY_OUT}")

    def _first_difference(self, journal: list[Entry]) -> str:
        longest = -least_over_ranks([-len(journal)])[0]
        journal = journal + [(_NOTHING,)] * (longest - len(journal))
        same = _all_same([hash(entry) >> 1 for entry in journal])
        if all(same):
            return "they have gathered or reduced different parameters since the last step"
        action, *numbers = journal[same.index(False)]
        # What all the ranks have in common would crowd out the names that matter.
        known = range(-least_over_ranks([-max(numbers, default=0)])[0] + 1)
        ours = set(numbers)
        common = least_over_ranks([int(number in ours) for number in known])
        telling = [number for number in numbers if not common[number]]
        names = listed([self._names.get(number, f"parameter {number}") for number in telling or numbers])
        said = _from_each_rank(f"{_ACTIONS[action]} {'only ' * bool(numbers and not telling)}{names}")
        other = next((rank for rank, text in enumerate(said) if text != said[0]), None)
        return (
            f"every rank {said[0]}, in another order"
            if other is None
            else f"rank 0 {said[0]}, but rank {other} {said[other]}"
        )


def _coordinator_of(optimizer: Any) -> Any:
    offload = optimizer.parameter_offload
    return getattr(offload, "param_coordinator", None) or offload.get_param_coordinator(training=True)


def _describe_module(module: Any) -> str:
    name = debug_module2name(module)
    return type(module).__name__ if name in ("", "unknown") else f"{name} ({type(module).__name__})"
