"""Under ZeRO-1/2, divide the experts' gradients by the number of all ranks whose tokens they saw."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.zero import Zero, replicas_of
from . import seams


def _probe() -> None:
    seams.ZERO_AVERAGE.expect(uses=["expert_dp_process_group", "div_"])
    if "get_gradient_for_reduction" not in seams.ZERO_AVERAGE.words():
        raise NotNeeded("average_tensor divides the whole bucket alike")
    seams.ZERO_AVERAGE.expect(uses=["ipg_bucket_has_moe_params", "params_in_ipg_bucket"])


def _divide_first(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed divides only by the number of an expert's copies, so divide by the remaining factor first."""
    import torch.distributed as dist

    for _, param, _ in optimizer.params_in_ipg_bucket:
        if not getattr(param, "allreduce", True):
            factor = replicas_of(optimizer) / dist.get_world_size(optimizer.expert_dp_process_group[param.group_name])
            if factor != 1:
                optimizer.get_gradient_for_reduction(param).data.div_(factor)
                PATCH.changed_results(f"the experts' gradients were {factor:g} times too large")
    return original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="zero-expert-average",
    fault="under ZeRO-1/2 the experts' gradients are ep_size times too large",
    affected="<0.15.4",
    silent=True,
    configs=({"zero_stage": (1, 2)},),
    only_if="the model has a deepspeed.moe layer with an ep_size over 1",
    probe=_probe,
    handlers=(Handler(seams.ZERO_AVERAGE, _divide_first, concerns=lambda optimizer: optimizer.has_moe_layers),),
)
