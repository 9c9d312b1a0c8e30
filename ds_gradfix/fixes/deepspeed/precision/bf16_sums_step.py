"""Hand `BF16_Optimizer`'s sums to the inner optimizer when they are not in fp32."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import Bf16Optimizer
from .._overrides import overriding
from . import seams


def _probe() -> None:
    if "fp32_groups_gradient_flat_partition" in seams.BF16_STEP.words():
        raise NotNeeded("BF16_Optimizer.step gives the master weights their gradients")
    seams.BF16_STEP.expect(uses=["optimizer", "step", "update_lp_params"])


def _sums_in_bf16(optimizer: Bf16Optimizer) -> bool:
    import torch

    return optimizer.grad_acc_dtype is not torch.float32


def _step(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    masters, inner_step = optimizer.fp32_groups_flat_partition, optimizer.optimizer.step

    def step_on_clipped_sums() -> None:
        for master, sums in zip(masters, optimizer.fp32_groups_gradient_flat_partition):
            master.grad = sums.to(master.dtype)
        inner_step()
        for master in masters:
            master.grad = None

    PATCH.changed_results()
    with overriding(optimizer.optimizer, step=step_on_clipped_sums):
        return original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="engine-bf16-sums-step",
    fault='a bf16 pipeline without ZeRO never updates its weights if grad_accum_dtype is "bf16"',
    affected="<0.15.1",
    silent=True,
    changes_numbers="a bf16 pipeline that sums in bf16 trains",
    configs=({"precision": ("bf16",), "zero_stage": (0,), "fp32_sums": (False,)},),
    only_if='the model is a PipelineModule, and grad_accum_dtype is "bf16"',
    probe=_probe,
    handlers=(Handler(seams.BF16_STEP, _step, concerns=_sums_in_bf16),),
)
