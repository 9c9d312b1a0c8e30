"""What every engine gets, whichever patches are on: one handshake with its peers, and an end to its record."""

from __future__ import annotations

from typing import Any

from ....peers.handshake import Handshake
from ....registry import Field, Handler, Original, Shared
from ....registry.records import drop_record
from ....views.engine import Engine
from ... import DEEPSPEED
from . import seams


def _catch_up() -> None:
    from deepspeed.accelerator import get_accelerator

    get_accelerator().synchronize()


HANDSHAKE = Handshake(DEEPSPEED.name, _catch_up)


def _group_of(engine: Engine) -> Any:
    """Every rank of the job builds a pipeline."""
    return None if engine.pipeline_parallelism else engine.seq_data_parallel_group


def confirm_peers(engine: Engine) -> None:
    """Raise `PeerError` unless the engine's other ranks have the same patches. Only the first call costs anything."""
    _CONFIRMED.of(engine)


def _post(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)  # makes the groups, and brings the ranks together to broadcast the weights
    HANDSHAKE.post(_group_of(engine))


def _confirm_if_partitioned(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    """Patches change what ZeRO sends from its first pass on. Other engines can wait until their ranks have met."""
    original(engine, *args, **kwargs)
    if engine.zero_optimization() and engine.basic_optimizer is not None and not engine.pipeline_parallelism:
        confirm_peers(engine)


def _confirm_before_update(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    confirm_peers(engine)
    return original(engine, *args, **kwargs)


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
        Handler(seams.TAKE_STEP, _confirm_before_update),
        Handler(seams.DESTROY, _drop_records),
    ),
)
_CONFIRMED = Field(LIFETIME.id, lambda engine: HANDSHAKE.confirm(_group_of(engine)))
