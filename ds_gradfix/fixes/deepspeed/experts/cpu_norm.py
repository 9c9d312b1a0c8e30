"""Let DeepSpeed join the norms of experts and other parameters on the CPU."""

from __future__ import annotations

import math
from types import FunctionType, SimpleNamespace
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from . import seams
from .norm import expert_groups


def _probe() -> None:
    import torch

    seams.NORM.expect(starts_with=["non_expert_norm", "mpu", "expert_tensors", "norm_type"])
    join = seams.NORM.own_code()[-1]
    on_cpu = {**join.__globals__, "get_accelerator": lambda: SimpleNamespace(FloatTensor=torch.FloatTensor)}
    try:
        FunctionType(join.__code__, on_cpu)(1.0, None, {}, 2)
    except TypeError:
        return
    raise NotNeeded("get_norm_with_moe_layers runs on the CPU")


def _join(original: Original, non_expert_norm: Any, mpu: Any, expert_tensors: Any, norm_type: Any = 2) -> Any:
    import torch
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.utils import get_global_norm_of_tensors

    if get_accelerator().FloatTensor is not torch.FloatTensor:
        return original(non_expert_norm, mpu, expert_tensors, norm_type)
    PATCH.acted()
    norms = [float(non_expert_norm)]
    for name, tensors in expert_tensors.items():
        norms.append(float(get_global_norm_of_tensors(tensors, norm_type, mpu, moe_ep_group=expert_groups()[name])))
    total = float(torch.tensor(norms).norm(norm_type))
    return total if math.isfinite(total) and min(norms) >= 0 else -1  # which is how DeepSpeed says "not finite"


PATCH = Patch(
    id="engine-cpu-expert-norm",
    fault="on the CPU, the step of BF16_Optimizer or of the fused wrapper raises TypeError if the model has experts",
    affected="<0.19.2",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0, 1)},),
    only_if="the job runs on the CPU, and the model has a deepspeed.moe layer",
    probe=_probe,
    handlers=(Handler(seams.NORM, _join),),
)
