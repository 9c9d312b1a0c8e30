"""Skip work of a pipeline step that changes no bit of its result."""

from __future__ import annotations

from .....registry import Handler, Patch, Target, lazy_module
from .....views.pipeline import PipelineEngine
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    seams.RUN_SCHEDULE.expect(uses=["_INSTRUCTION_MAP", "num_pipe_buffers"], takes=["pipe_schedule"])
    Target("deepspeed.runtime.pipe.schedule:TrainSchedule.steps").expect(uses=["micro_batches", "stages", "stage_id"])
    seams.REDUCE_REPLICAS.expect(starts_with=["self", "grads"], uses=["allreduce_no_retain"])


def _is_the_only_replica(engine: PipelineEngine) -> bool:
    return engine.mpu.get_data_parallel_world_size() == 1


PATCH = Patch(
    id="pipeline-shortcuts",
    fault="a pipeline all-reduces the gradients of a lone replica, rebuilds its schedule, and keeps what it has sent",
    mends=False,
    configs=({"zero_stage": (0, 1)},),
    only_if="the model is a PipelineModule",
    probe=_probe,
    handlers=(
        Handler(seams.RUN_SCHEDULE, _handlers.replay),
        Handler(seams.REDUCE_REPLICAS, _handlers.skip_the_copies, concerns=_is_the_only_replica),
    ),
)
