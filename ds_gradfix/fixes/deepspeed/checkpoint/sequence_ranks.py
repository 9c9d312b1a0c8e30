"""Let every sequence-parallel rank read the one model file, since each holds the whole model."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from . import seams

_RANK_IN_SEQUENCE = Target("deepspeed.runtime.sequence_parallel.parallel_state_sp:get_model_parallel_rank")


def _probe() -> None:
    if "checkpoint_mp_rank" in seams.LOAD_MODEL.words():
        raise NotNeeded("checkpoints have a rank of their own")
    if not _RANK_IN_SEQUENCE.exists():
        raise NotNeeded("the rank in a sequence is not taken for a model-parallel rank")
    seams.PICK_MODEL_FILE.expect(starts_with=["self", "mp_world_size", "mp_rank"])


def _first_file(original: Original, loader: Any, mp_world_size: int, mp_rank: int, *args: Any, **kwargs: Any) -> Any:
    if mp_world_size == 1 and mp_rank > 0:
        PATCH.acted()
        mp_rank = 0
    return original(loader, mp_world_size, mp_rank, *args, **kwargs)


PATCH = Patch(
    id="engine-sequence-resume",
    fault="a job with Ulysses sequence parallelism crashes when it loads a checkpoint",
    affected=">=0.18.2,<0.19.6",
    only_if="the job passes Ulysses' mpu to deepspeed.initialize, and calls engine.load_checkpoint",
    probe=_probe,
    handlers=(Handler(seams.PICK_MODEL_FILE, _first_file),),
)
