"""Let `overlap_grad_reduce` cope with parameters that a step, or a rank, does not use."""

from __future__ import annotations

from .....registry import Handler, Patch, Unrecognised, lazy_module
from ... import seams
from ...distributed import expect_distributed_package

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    expect_distributed_package()
    if not seams.GRADIENT_READY.exists():
        raise Unrecognised("there is no DistributedDataParallel with bucket groups, which came with 0.9")
    seams.GRADIENT_READY.expect(starts_with=["self", "param"], uses=["is_last_microbatch", "start_grad_sync"])
    seams.LAUNCH_BUCKET_GROUP.expect(uses=["grad_reduce_handle"])
    seams.INTERLEAVED_SCHEDULE.expect(takes=["model"])
    for seam in (seams.START_SYNC, seams.FINISH_SYNC, seams.CLEAR_BUFFERS):
        seam.expect(uses=["bucket_groups", "expert_parallel_bucket_groups"])


def _needs_zero_grad_buffer() -> bool:
    """From 0.16 a script may zero the gradients by hand, as long as it always does."""
    return "is_first_batch" not in seams.GRADIENT_READY.words()


PATCH = Patch(
    id="megatron-overlap-unused",
    fault="overlap_grad_reduce asserts, or sums the wrong buckets, when ranks or steps use different parameters",
    affected=">=0.4",
    silent=True,
    changes_numbers="with overlap_grad_reduce, ranks that use different parameters no longer mix up their buckets",
    configs=({"overlap_grad_reduce": (True,)},),
    only_if="overlap_grad_reduce is on, and a step or a rank skips some parameters or uses them in another order",
    probe=_probe,
    protocol=2,
    handlers=(
        Handler(seams.BUILD_DDP, _handlers.build),
        Handler(seams.CLEAR_BUFFERS, _handlers.begin_step),
        Handler(seams.DDP_FORWARD, _handlers.look_before_forward, needed=_needs_zero_grad_buffer),
        Handler(seams.GRADIENT_READY, _handlers.count_gradient),
        Handler(seams.LAUNCH_BUCKET_GROUP, _handlers.launch_once),
        Handler(seams.START_SYNC, _handlers.start),
        Handler(seams.FINISH_SYNC, _handlers.finish),
        Handler(seams.INTERLEAVED_SCHEDULE, _handlers.link_chunks),
    ),
)
