"""Do not prefetch for the first training pass by an order of modules that was recorded without gradients.

ZeRO-3 learns that a module uses another's weight only if it finds the weight absent as it is read. One that has been
prefetched goes unnoticed, and nothing gathers it for the backward pass.
"""

from __future__ import annotations

from typing import Any

from ....registry import Edits, Field, Handler, Original, Patch, Target
from . import seams

_PREFETCH_SIZE = "_PartitionedParameterCoordinator__prefetch_bucket_sz"


def _probe() -> None:
    Target(f"{seams.OFFLOAD}.setup_zero_stage3_hooks").expect(uses=["reset_step", "register_forward_pre_hook"])
    seams.ENTER_MODULE.expect(uses=["is_complete_trace", "_invalidate_trace"])
    Target(f"{seams.COORDINATOR}.__init__").expect(uses=[_PREFETCH_SIZE])


def _start_training_without_prefetching(original: Original, coordinator: Any) -> Any:
    """Only prefetching pauses. The recorded order stays, since it tells DeepSpeed which weights to release early."""
    result = original(coordinator)
    if not _HAS_TRAINED.of(coordinator):
        import torch

        if _HAS_TRAINED.set(coordinator, torch.is_grad_enabled()) and coordinator.is_complete_trace():
            _PAUSE.of(coordinator).set(coordinator, _PREFETCH_SIZE, 0)
            PATCH.acted()
    elif _PAUSE.get(coordinator):
        _PAUSE.drop(coordinator)
    return result


PATCH = Patch(
    id="zero-stage3-borrowed-weight",
    fault="after generating under ZeRO-3, a loss that reads the head's weight itself crashes, as TRL's GRPO does",
    affected=">=0.15.4",
    configs=({"zero_stage": (3,)},),
    only_if="the model generates before it trains, and training uses a module's weight without calling the module",
    probe=_probe,
    handlers=(Handler(seams.START_PASS, _start_training_without_prefetching),),
)
_HAS_TRAINED = Field(PATCH.id, lambda coordinator: False)
_PAUSE = Field(PATCH.id, lambda coordinator: Edits(), close=Edits.undo)
