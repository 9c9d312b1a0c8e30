"""Enter each of ZeRO-3's collectives in the journal of its ranks."""

from __future__ import annotations

from typing import Any, Collection, NamedTuple

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from .....peers.job import PerDefaultGroup, Ranks, ranks_of
from .....registry import Field, Original
from .....views.parameter import Param
from .....views.stage3 import Coordinator, Stage3, bucket_to_reduce, coordinator_of
from ...engine.lifetime import HANDSHAKE
from . import PATCH
from .journal import GATHER, PASS, REDUCE, STEP, Lockstep, diverged


class _Member(NamedTuple):
    lockstep: Lockstep
    group: Any


def _member_of(group: Any) -> _Member | None:
    """None for one rank, and for ranks that have built no optimizer since the patch came."""
    lockstep = _locksteps().get(ranks_of(group))
    return None if lockstep is None else _Member(lockstep, group)


_locksteps: PerDefaultGroup[dict[Ranks, Lockstep]] = PerDefaultGroup(dict)
_OF_OPTIMIZER = Field(PATCH.id, lambda optimizer: _member_of(optimizer.dp_process_group))
_OF_COORDINATOR: Field[_Member | None] = Field(PATCH.id, lambda coordinator: None)
_HAS_ASKED = Field(PATCH.id, lambda coordinator: False)


def join_peers(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> None:
    """Tensor-parallel ranks hold other shards, so only the ranks that share parameters are compared."""
    group = kwargs.get("dp_process_group")
    ranks = ranks_of(group)
    if len(ranks) == 1:
        original(optimizer, *args, **kwargs)
        return
    lockstep = _locksteps().get(ranks) or Lockstep(ranks)
    HANDSHAKE.post(group)
    original(optimizer, *args, **kwargs)  # its barriers ensure that every rank has posted
    HANDSHAKE.confirm(group, met=ranks)
    _locksteps()[ranks] = lockstep
    lockstep.names.update({param.ds_id: name for name, param in optimizer.module.named_parameters()})
    member = _OF_OPTIMIZER.set(optimizer, _Member(lockstep, group))
    _OF_COORDINATOR.set(coordinator_of(optimizer), member)


def before_gather(original: Original, coordinator: Coordinator, params: Collection[Param], *args: Any) -> Any:
    member = _OF_COORDINATOR.of(coordinator)
    if member is None and params and not _HAS_ASKED.get(coordinator):  # a reference model, say, has no optimizer
        _HAS_ASKED.set(coordinator, True)
        member = _OF_COORDINATOR.set(coordinator, _member_of(next(iter(params)).ds_process_group))
    if member:
        absent = sorted([param.ds_id for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE])
        if absent:
            member.lockstep.note((GATHER, *absent), coordinator, member.group)
    return original(coordinator, params, *args)


def before_lone_gather(original: Original, module: torch.nn.Module, parameter: Param) -> Any:
    is_absent = getattr(parameter, "ds_status", None) == ZeroParamStatus.NOT_AVAILABLE
    if is_absent and (member := _member_of(parameter.ds_process_group)):
        member.lockstep.confirm_lone_gather(parameter.ds_id, member.group)
    return original(module, parameter)


def before_reduce(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> Any:
    member = _OF_OPTIMIZER.of(optimizer)
    if member and (numbers := [param.ds_id for param in bucket_to_reduce(optimizer, args)]):
        sorts = optimizer.reduce_scatter or not optimizer.contiguous_gradients
        entry = (REDUCE, *(sorted(numbers) if sorts else numbers))
        member.lockstep.note(entry, coordinator_of(optimizer), member.group)
    return original(optimizer, *args, **kwargs)


def before_pass(original: Original, coordinator: Coordinator) -> Any:
    member = _OF_COORDINATOR.of(coordinator)
    if member and not coordinator.is_complete_trace():  # only then does `reset_step` run collectives
        member.lockstep.note((PASS,), coordinator, member.group)
    try:
        return original(coordinator)
    except RuntimeError as error:
        if "Detected a disagreement" not in str(error):
            raise
        raise diverged("they ran different modules while DeepSpeed was recording their order") from error


def before_step(original: Original, optimizer: Stage3) -> Any:
    if member := _OF_OPTIMIZER.of(optimizer):
        member.lockstep.note((STEP,), None, member.group)
    return original(optimizer)


def before_module(original: Original, coordinator: Coordinator, sub_module: torch.nn.Module) -> Any:
    member = _OF_COORDINATOR.of(coordinator)
    if member and coordinator.is_complete_trace():
        position = coordinator._PartitionedParameterCoordinator__step_id
        recorded = coordinator._PartitionedParameterCoordinator__submodule_order
        if position >= len(recorded) or recorded[position] is not sub_module:
            member.lockstep.note_departure(sub_module, position, recorded)
    return original(coordinator, sub_module)
