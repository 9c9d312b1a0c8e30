"""Once ranks have added up their gradients, a micro-batch can be dropped only by all of them.

Asking the peers in every step would cost all jobs a message. So a rank that drops leaves a note in the job's store,
and after the update looks for its neighbour's. Unless all have dropped, one of them finds none.
"""

from __future__ import annotations

from typing import Sequence

from ....errors import PeerError
from ....peers.job import job_store, ranks_of
from ....views.engine import Engine


def _key(rank: int, drop: str) -> str:
    return f"ds_gradfix/dropped/{rank}/{drop}"


def announce(engine: Engine, drop: str) -> None:
    job_store().add(_key(engine.global_rank, drop), 1)


def confirm(engine: Engine, drops: Sequence[str]) -> None:
    from deepspeed.accelerator import get_accelerator

    ranks = ranks_of(engine.seq_data_parallel_group)
    neighbour = ranks[(ranks.index(engine.global_rank) + 1) % len(ranks)]
    get_accelerator().synchronize()  # the update's collectives end only when every rank has come this far
    if not all(job_store().add(_key(neighbour, drop), 0) for drop in drops):
        raise PeerError(
            f"rank {engine.global_rank} dropped a micro-batch with zero_grad(), and rank {neighbour} did not. ZeRO had "
            "already added up their gradients, so the last update is that of neither. Let all ranks decide together, "
            "or multiply this rank's loss by zero before backward."
        )
