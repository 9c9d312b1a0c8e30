"""Let ZeRO's gradient hooks count on a torch that lacks a private function, or has its old form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ....registry import Handler, Original, Patch
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.COUNT_USED.expect(uses=["check_internal_apis_for_count_used_parameters"], starts_with=["parameters"])


def _count(original: Original, parameters: Sequence[torch.Tensor]) -> int:
    try:
        return original(parameters)
    except (AssertionError, AttributeError):
        import torch
        from deepspeed.runtime.utils import check_internal_apis_for_count_used_parameters

        PATCH.acted()
        if not check_internal_apis_for_count_used_parameters():
            # The count only ends a direct `loss.backward()`, which DeepSpeed refuses on such a torch.
            return len(parameters)
        with torch.enable_grad():  # hooks run without it, and torch 2.3 then finds no parameter's node
            return original(parameters)


PATCH = Patch(
    id="zero-hook-count",
    fault="on an old torch, ZeRO-2 and ZeRO-3 crash in count_used_parameters_in_backward",
    affected=">=0.18.3",
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="torch is 2.4 or older",
    probe=_probe,
    handlers=(Handler(seams.COUNT_USED, _count),),
)
