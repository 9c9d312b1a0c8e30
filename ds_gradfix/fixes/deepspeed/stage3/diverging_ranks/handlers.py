"""Hold a round at each place where ZeRO-3 would block on the other ranks, or change what they rely on."""

from __future__ import annotations

import functools
from typing import Any, Collection, Sequence, cast

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from .....errors import GradfixError
from .....peers.job import ranks_of
from .....registry import Original
from .....views.engine import Engine
from .....views.parameter import Param
from .....views.stage3 import (
    Coordinator,
    Stage3,
    bucket_keys,
    bucket_to_reduce,
    empty_bucket,
    send_bucket,
    set_boundary,
)
from .....views.wrappers import as_stage3
from .....views.zero import replicas_of
from ...engine.lifetime import confirm_peers
from . import PATCH
from .history import SumHistory
from .intents import Intent, Kind
from .refusals import refuse_unsupported
from .team import Receive, Team, current_team, free_team, start_team


def join_team(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if engine.zero_optimization_stage() != 3 or dist.get_world_size(engine.seq_data_parallel_group) == 1:
        return
    refuse_unsupported(engine)
    optimizer = as_stage3(engine.optimizer)
    confirm_peers(engine, () if optimizer is None else ranks_of(None))  # an optimizer is built with barriers
    start_team(torch.device(engine.device)).add(engine.module, optimizer)


class _Arrived:
    """The handle of a gather that has been served. DeepSpeed releases the parameter if no module comes to use it."""

    def __init__(self, param: Param) -> None:
        self._param = param

    def wait(self, handle_dependency: bool = True) -> None:
        self._param.ds_status = ZeroParamStatus.AVAILABLE


def _hand_to(coordinator: Coordinator, param: Param) -> None:
    param.ds_status = ZeroParamStatus.INFLIGHT
    coordinator._PartitionedParameterCoordinator__inflight_param_registry[param] = _Arrived(param)
    coordinator._PartitionedParameterCoordinator__n_available_params += param.ds_numel


def _fetch(team: Team, kind: Kind, params: Sequence[Param], receive: Receive, detail: str = "") -> None:
    absent = [param for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE]
    if all(param.ds_id in team.params for param in absent):
        team.fetch(kind, absent, receive, detail)
    elif dist.get_world_size(absent[0].ds_process_group) == team.size:  # no peer could find them, so all must ask
        ids = [param.ds_id for param in absent]
        team.wait_for(Intent(Kind.SCRIPT_COLLECTIVE, ids, detail="a gather, outside the patch's engines, of"))


def gather_for_modules(original: Original, coordinator: Coordinator, params: Collection[Param], forward: bool) -> Any:
    if (team := free_team()) is None:
        return original(coordinator, params, forward)
    kind = Kind.FORWARD_GATHER if forward else Kind.BACKWARD_GATHER
    with team.turn():
        _fetch(team, kind, sorted(params, key=lambda param: param.ds_id), functools.partial(_hand_to, coordinator))
        return original(coordinator, params, forward)


def gather_directly(
    original: Original, init: Any, param_list: Sequence[Param], async_op: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """The intent keeps the list's order and `async_op`, since both decide which collectives DeepSpeed runs."""
    if (team := free_team()) is None:
        return original(init, param_list, async_op, *args, **kwargs)
    with team.turn():
        _fetch(team, Kind.DIRECT_GATHER, param_list, lambda param: _Arrived(param).wait(), "async" * async_op)
        return original(init, param_list, async_op, *args, **kwargs)


def _team_of(optimizer: Stage3) -> Team | None:
    team = free_team()
    return team if team is not None and optimizer in team.sums else None


def _refuse_if_unknown(optimizer: Stage3) -> None:
    team = current_team()
    if (team is None or optimizer not in team.sums) and replicas_of(optimizer) > 1:
        raise GradfixError(f"{PATCH.id} must be on before deepspeed.initialize builds a ZeRO-3 optimizer")


def reduce_bucket(original: Original, optimizer: Stage3, *key: Any, **kwargs: Any) -> Any:
    ids = [param.ds_id for param in bucket_to_reduce(optimizer, key)]
    if not ids:
        return original(optimizer, *key, **kwargs)
    if (team := _team_of(optimizer)) is None:
        _refuse_if_unknown(optimizer)
        return original(optimizer, *key, **kwargs)
    sums, sorts = team.sums[optimizer], optimizer.reduce_scatter or not optimizer.contiguous_gradients
    dtype = str(key[0] if key else optimizer.communication_data_type).rpartition(".")[2]
    with team.turn():
        if team.wait_for(Intent(Kind.REDUCE, sorted(ids) if sorts else ids, sums.number, dtype)):
            sums.reductions += 1
        else:
            empty_bucket(optimizer, key)
        return original(optimizer, *key, **kwargs)


def end_pass(original: Original, optimizer: Stage3) -> Any:
    """A rank stays in its pass, where DeepSpeed knows how to add to the sums, until its peers' gradients are in."""
    if (team := _team_of(optimizer)) is not None:
        for key in bucket_keys(optimizer):
            send_bucket(optimizer, key)
        with team.turn():
            team.wait_for(Intent(Kind.END_OF_PASS))
        team.sums[optimizer].has_served_since_pass = False
    return original(optimizer)


def note_clear(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> Any:
    """No round, since one rank alone may well clear sums that hold nothing."""
    if (team := _team_of(optimizer)) is not None:
        team.sums[optimizer].note_clear()
    return original(optimizer, *args, **kwargs)


def discard_together(engine: Engine, params: object) -> None:
    """Wait for the peers, which may still be sending the pass that is dropped."""
    optimizer = cast(Stage3, engine.optimizer)
    if (team := _team_of(optimizer)) is not None:
        with team.turn():
            team.wait_for(Intent(Kind.CLEAR))
        team.sums[optimizer].note_clear()


def step_together(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> Any:
    if (team := _team_of(optimizer)) is None:
        return original(optimizer, *args, **kwargs)
    sums = team.sums[optimizer]
    with team.turn():
        notes = sums.cleared_after, team.subgroup_calls.take()
        team.wait_for(Intent(Kind.STEP, optimizer=sums.number, notes=notes))
        _end_served_pass(optimizer, sums)
        sums.reductions = sums.cleared_after = 0
        return original(optimizer, *args, **kwargs)


def _end_served_pass(optimizer: Stage3, sums: SumHistory) -> None:
    """For a rank that has run fewer backward passes than a peer, or none. The end of a pass makes the sums ready."""
    if not sums.has_served_since_pass:
        return
    sums.has_served_since_pass = False
    if any(bucket_to_reduce(optimizer, key) for key in bucket_keys(optimizer)):
        raise GradfixError("a backward pass that the engine did not finish has left gradients that no peer expects")
    set_boundary(optimizer)
    optimizer.independent_gradient_partition_epilogue()


def read_together(original: Original, optimizer: Stage3, param: Param) -> Any:
    """Wait for the peers, since one that runs more backward passes must add them before the gradient is read."""
    if (team := _team_of(optimizer)) is not None:
        with team.turn():
            team.wait_for(Intent(Kind.SCRIPT_COLLECTIVE, [param.ds_id], detail="safe_get_full_grad for"))
            _end_served_pass(optimizer, team.sums[optimizer])
    return original(optimizer, param)


def load_together(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """A peer that is still evaluating must not get shards of the loaded weights."""
    if (team := free_team()) is not None and team.callers.knows(engine.module):
        with team.turn():
            team.wait_for(Intent(Kind.SCRIPT_COLLECTIVE, detail="load_checkpoint"))
    return original(engine, *args, **kwargs)


def leave_first(original: Original, group: Any = None, *args: Any, **kwargs: Any) -> Any:
    if (team := free_team()) is not None and group in (None, dist.group.WORLD):
        team.leave()
    return original(group, *args, **kwargs)
