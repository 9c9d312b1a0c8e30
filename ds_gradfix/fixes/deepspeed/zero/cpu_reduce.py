"""Make ZeRO-1/2 reduce CPU gradients when `contiguous_gradients` is off."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.zero import Zero, replicas_of
from ..engine.lifetime import HANDSHAKE
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    import torch

    seams.REDUCE_LOOSE.expect(uses=["split_half_float_double"])
    if seams.SPLIT_BY_DTYPE.own_code()[-1]([torch.zeros(1, device="cpu")]):
        raise NotNeeded("CPU gradients are not lost when they are grouped by dtype")


def _by_dtype(original: Original, tensors: Sequence[torch.Tensor]) -> Any:
    if not tensors or tensors[0].device.type != "cpu":
        return original(tensors)
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


def _is_on_the_cpu(optimizer: Zero) -> bool:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().device_name() == "cpu"


def _reduce_among_peers(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    if replicas_of(optimizer) == 1:
        return None  # as on stock: a reduction would only round the sums to the dtype in which they are sent
    _CONFIRMED.of(optimizer)
    PATCH.changed_results("each rank used its own gradients alone")
    return original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="zero-cpu-reduce",
    fault="on the CPU, ZeRO-1/2 without contiguous_gradients never reduces the gradients",
    affected="<0.19.8",
    silent=True,
    configs=({"zero_stage": (1, 2), "offload": (False,)},),
    only_if="the job trains on the CPU, on several ranks, with contiguous_gradients off",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.SPLIT_BY_DTYPE, _by_dtype),
        Handler(seams.REDUCE_LOOSE, _reduce_among_peers, concerns=_is_on_the_cpu),
    ),
)
_CONFIRMED = Field(PATCH.id, lambda optimizer: HANDSHAKE.confirm(optimizer.dp_process_group))
