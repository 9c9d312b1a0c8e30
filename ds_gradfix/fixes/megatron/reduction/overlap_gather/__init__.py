"""Let `overlap_param_gather` cope with modules that a step, or a rank, skips or runs in another order."""

from __future__ import annotations

from .....registry import Handler, Patch, Unrecognised, lazy_module
from .....views.megatron import DataParallel
from ... import seams
from ...distributed import expect_distributed_package

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    expect_distributed_package()
    if not seams.FINISH_GATHER.exists():
        raise Unrecognised("there is no DistributedDataParallel with bucket groups, which came with 0.9")
    seams.FINISH_GATHER.expect(
        starts_with=["self", "skip_next_bucket_dispatch"],
        uses=["param_gather_dispatched", "param_gather_handle", "start_param_sync", "next_param_gather_bucket_group"],
    )
    seams.BUILD_DDP.expect(uses=["remove_forward_pre_hook_handles"])


def _overlaps(model_or_bucket_group: DataParallel) -> bool:
    return bool(getattr(model_or_bucket_group.ddp_config, "overlap_param_gather", False))


PATCH = Patch(
    id="megatron-overlap-gather",
    fault="overlap_param_gather asserts, or gathers the wrong buckets, when ranks or steps run different modules",
    affected=">=0.9",
    silent=True,
    requires=("megatron-overlap-unused",),  # or the same job goes on to mix up its reductions
    configs=({"overlap_param_gather": (True,)},),
    only_if="a step or a rank skips some modules, or runs them in another order",
    probe=_probe,
    protocol=1,
    handlers=(
        Handler(seams.BUILD_DDP, _handlers.build),
        Handler(seams.DDP_FORWARD, _handlers.forward, concerns=_overlaps),
        Handler(seams.FINISH_GATHER, _handlers.gather_in_order),
        Handler(seams.GRADIENT_READY, _handlers.check_gradient, concerns=_overlaps),
        Handler(seams.START_SYNC, _handlers.start_reductions, concerns=_overlaps),
        Handler(seams.FINISH_SYNC, _handlers.finish_reductions, concerns=_overlaps),
    ),
)
