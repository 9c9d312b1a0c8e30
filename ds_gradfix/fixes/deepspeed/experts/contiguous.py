"""Send ZeRO-1's gradients along the only path that knows the experts' process groups."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch, Target
from ....views.zero import Zero
from ..zero.seams import OPTIMIZER
from . import seams


def _probe() -> None:
    seams.ZERO_SETTINGS.expect(uses=["contiguous_gradients", "ep_process_group"])
    for method in ("reduce_ipg_grads", "buffered_reduce_fallback"):
        Target(f"{OPTIMIZER}.{method}").expect(lacks=["expert_dp_process_group", "real_dp_process_group"])


def _make_contiguous(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    result = original(optimizer, *args, **kwargs)  # which refuses the setting under ZeRO-2
    are_spread = any(dist.get_world_size(group) > 1 for group in optimizer.ep_process_group.values())
    if are_spread and not optimizer.contiguous_gradients:
        optimizer.contiguous_gradients = True
        PATCH.changed_results()
    return result


PATCH = Patch(
    id="zero-expert-contiguous",
    fault="ZeRO-1 without contiguous_gradients averages each expert's gradient with those of other experts",
    silent=True,
    changes_numbers="contiguous_gradients is turned on, without which different experts' gradients were averaged",
    configs=({"zero_stage": (1,), "contiguous_gradients": (False,), "offload": (False,)},),
    only_if="the model has a deepspeed.moe layer with an ep_size over 1",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.ZERO_SETTINGS, _make_contiguous),),
)
