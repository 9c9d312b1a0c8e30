"""What every engine gets, whichever patches are on: one handshake with its peers, and an end to its record."""

from __future__ import annotations

from typing import Any, Sequence

from ....peers.handshake import Handshake
from ....peers.job import ranks_of
from ....registry import Field, Handler, Original, Shared, activity
from ....registry.records import drop_record
from ....views.engine import Engine
from ....views.pipeline import PipelineEngine
from ... import DEEPSPEED
from ..pipeline import seams as pipeline_seams
from . import seams


def _catch_up() -> None:
    from deepspeed.accelerator import get_accelerator

    get_accelerator().synchronize()


HANDSHAKE = Handshake(DEEPSPEED.name, _catch_up)


def _group_of(engine: Engine) -> Any:
    """None, which means the whole job, for a pipeline: every rank takes part in building one."""
    return None if engine.pipeline_parallelism else engine.seq_data_parallel_group


def confirm_peers(engine: Engine, met: Sequence[int] = ()) -> None:
    """Raise `PeerError` unless the engine's other ranks have the same patches. Only the first call costs anything.

    `met` are ranks with which the engine has started an all-reduce or a barrier. See `Handshake.confirm`.
    """
    if not _CONFIRMED.of(engine):
        HANDSHAKE.confirm(_group_of(engine), met)
        _CONFIRMED.set(engine, True)


def _post(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    """Ranks have certainly met only if the group is new: the source of the broadcast of weights may run ahead."""
    from torch.distributed.distributed_c10d import _world

    old_groups = list(_world.pg_map)
    original(engine, *args, **kwargs)
    group = _group_of(engine)
    HANDSHAKE.post(group, together=group is not None and group not in old_groups)


def _confirm_if_partitioned(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    """Patches change what ZeRO sends from its first pass on. Other engines can wait until their ranks have met."""
    original(engine, *args, **kwargs)
    if engine.zero_optimization() and engine.basic_optimizer is not None and not engine.pipeline_parallelism:
        had_barrier = engine.zero_optimization_stage() == 3
        confirm_peers(engine, ranks_of(_group_of(engine)) if had_barrier else ())


def _confirm_stages(original: Original, engine: PipelineEngine, *args: Any, **kwargs: Any) -> None:
    """DeepSpeed has just summed over the ranks of this replica. Other replicas may still be loading their weights."""
    original(engine, *args, **kwargs)
    confirm_peers(engine, ranks_of(engine.grid.get_model_parallel_group()))


def note_first_step(engine: Engine) -> None:
    _HAS_STEPPED.of(engine)


def confirm_before_update(engine: Engine) -> None:
    note_first_step(engine)  # as in `step`, which a pipeline never calls; a trainer may replace either method
    if not _CONFIRMED.of(engine):
        has_reduced = engine.enable_backward_allreduce and not engine.pipeline_parallelism
        confirm_peers(engine, ranks_of(_group_of(engine)) if has_reduced else ())


def _drop_records(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(engine, *args, **kwargs)
    finally:
        drop_record(vars(engine).get("optimizer"))  # absent if the constructor failed
        drop_record(engine)


LIFETIME = Shared(
    id="engine-lifetime",
    handlers=(
        Handler(seams.CONFIGURE_MODEL, _post),
        Handler(seams.INIT, _confirm_if_partitioned),
        Handler(pipeline_seams.INIT, _confirm_stages),
        Handler(seams.DESTROY, _drop_records),
    ),
)
_CONFIRMED = Field(LIFETIME.id, lambda engine: False)
_HAS_STEPPED = Field(LIFETIME.id, lambda engine: activity.note_first_step(engine, engine.optimizer))
