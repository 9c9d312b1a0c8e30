"""Load the partitions that `BF16_Optimizer` saves when it runs without ZeRO."""

from __future__ import annotations

import os
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine, restores_optimizer
from ....views.wrappers import as_bf16_optimizer
from . import seams
from ._without_zero import go_on_from_weights, loads_bf16_without_zero


def _probe() -> None:
    seams.LOAD.expect(uses=["_load_checkpoint", "_load_zero_checkpoint"])
    if seams.LOAD.words() & {"bfloat16_enabled", "BF16_Optimizer"}:
        raise NotNeeded("a bf16 job loads its partitions with or without ZeRO")
    seams.LOAD_MODEL.expect(starts_with=["self", "load_dir", "tag"], takes=["load_optimizer_states"])


def _load_partitions(original: Original, engine: Engine, folder: str, tag: str, *args: Any, **kwargs: Any) -> Any:
    options = seams.LOAD_MODEL.by_name(args, kwargs, after=3)
    is_partitioned = as_bf16_optimizer(engine.optimizer) is not None and loads_bf16_without_zero(engine)
    if not is_partitioned or not restores_optimizer(options):
        return original(engine, folder, tag, **options)
    # The model file holds the state of the first replica at most.
    path, client_state = original(engine, folder, tag, **{**options, "load_optimizer_states": False})
    if path is None:
        return path, client_state
    PATCH.changed_results()
    client_state.pop("optimizer", None)
    if _was_partitioned(folder, tag):
        engine._load_zero_checkpoint(folder, tag)
    else:
        go_on_from_weights(engine)
    return path, client_state


def _was_partitioned(folder: str, tag: str) -> bool:
    """Looks for any rank's file: a rank that lacks its own must fail, and not start afresh beside the others."""
    return any("zero_pp_rank" in name for name in os.listdir(os.path.join(folder, str(tag))))


PATCH = Patch(
    id="engine-bf16-optimizer-resume",
    fault="a bf16 pipeline without ZeRO crashes when it loads a checkpoint, or loads no optimizer state",
    affected=">=0.18.0",
    changes_numbers="BF16_Optimizer without ZeRO goes on from the weights and moments of a loaded checkpoint",
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the model is a PipelineModule, and the script calls engine.load_checkpoint",
    probe=_probe,
    handlers=(Handler(seams.LOAD_MODEL, _load_partitions),),
)
