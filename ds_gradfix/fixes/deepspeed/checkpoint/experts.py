"""Load the ZeRO partitions of a model with experts under sequence parallelism, whose checkpoint miscounts them."""

from __future__ import annotations

import os
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ..engine.seams import ENGINE
from . import seams


def _probe() -> None:
    save = Target(f"{ENGINE}._save_moe_checkpoint")
    if save.words() & {"seq_dp_world_size", "_common_checkpoint_state"}:
        raise NotNeeded("the checkpoint counts the sequence-parallel ranks")
    save.expect(uses=["dp_world_size"])
    seams.LOAD_PARTITIONS.expect(starts_with=["self", "load_dir", "tag"], uses=["seq_dp_world_size"])


def _count_partitions(original: Original, engine: Engine, folder: str, tag: str, *args: Any, **kwargs: Any) -> Any:
    if engine.has_moe_layers and engine.loaded_checkpoint_dp_world_size != engine.seq_dp_world_size:
        names = os.listdir(os.path.join(folder, str(tag)))
        partitions = {name.partition("_mp_rank_")[0] for name in names if "zero_pp_rank_" in name}
        if len(partitions) == engine.seq_dp_world_size:
            PATCH.acted()
            engine.loaded_checkpoint_dp_world_size = len(partitions)
    return original(engine, folder, tag, *args, **kwargs)


PATCH = Patch(
    id="engine-expert-resume",
    fault="with experts and sequence parallelism, ZeRO refuses its own checkpoint for another world size",
    affected="<0.18.4",
    configs=({"zero_stage": (1, 2)},),
    only_if="the model has experts, the job is sequence-parallel, and the script calls engine.load_checkpoint",
    probe=_probe,
    handlers=(Handler(seams.LOAD_PARTITIONS, _count_partitions),),
)
