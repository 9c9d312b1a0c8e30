"""Keep `GatheredParameters` from writing back weights that a forward pass had gathered in autocast's precision."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.parameter import Param
from . import seams


def _probe() -> None:
    if not Target("deepspeed.runtime.zero.partition_parameters:get_allgather_dtype").exists():
        raise NotNeeded("weights are gathered in their own precision")
    seams.BEGIN_GATHERING.expect(uses=["enabled", "params", "all_gather"], lacks=["partition"])


def _may_be_rounded(param: Param) -> bool:
    """One that a module is using cannot be released, and each update gathers the persistent ones exactly."""
    from deepspeed.runtime.zero.partition_parameters import get_allgather_dtype

    is_narrowed = get_allgather_dtype(param, param.ds_tensor) != param.dtype
    return is_narrowed and param.ds_status.name == "AVAILABLE" and not (param.ds_active_sub_modules or param.ds_persist)


def _gather_afresh(original: Original, context: Any) -> Any:
    if context.enabled and context.src_rank is not None:
        for param in filter(_may_be_rounded, context.params):
            if param.requires_grad:  # the next update would restore it from its master copy
                PATCH.acted()
            else:
                PATCH.changed_results()
            param.partition(has_been_updated=False)
    return original(context)


PATCH = Patch(
    id="zero-stage3-rounded-weights",
    fault="with ZeRO-3 and torch_autocast, GatheredParameters after an evaluation rounds fp32 weights",
    affected=">=0.17.2",
    silent=True,
    changes_numbers="GatheredParameters now gives and keeps the fp32 weights, and not their rounded copies",
    configs=({"zero_stage": (3,), "autocast": ("fp16", "bf16")},),
    only_if="the script saves or edits gathered weights after an evaluation",
    probe=_probe,
    handlers=(Handler(seams.BEGIN_GATHERING, _gather_afresh),),
)
