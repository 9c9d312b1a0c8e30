"""Add the experts to the norm that the unfused half-precision wrapper clips by."""

from __future__ import annotations

import math
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Unrecognised
from ....views.optimizers import Fp16Optimizer
from ....views.wrappers import wrapper_of
from ..precision import seams
from .norm import expert_groups, experts_among, share_of_norm


def _probe() -> None:
    if "get_norm_with_moe_layers" in seams.UNFUSED_STEP.words():
        raise NotNeeded("FP16_UnfusedOptimizer.step takes the experts' norm")
    if seams.UNFUSED_SHARED_NORM.exists():
        seams.UNFUSED_SHARED_NORM.expect(uses=["is_moe_param"])
        seams.UNFUSED_STEP.expect(uses=[seams.UNFUSED_SHARED_NORM.name])
        if any("expert" in word or "moe" in word for word in seams.UNFUSED_STEP.words()):
            raise Unrecognised("FP16_UnfusedOptimizer.step treats experts in an unknown way")
    else:
        seams.UNFUSED_STEP.expect(uses=["split_params_grads_into_shared_and_expert_params", "_"])
    seams.UNFUSED_UNSCALE.expect(starts_with=["self", "total_norm"])


def _experts_of(wrapper: Fp16Optimizer) -> list[Any]:
    return experts_among(parameter for group in wrapper.fp16_groups for parameter in group)


def _has_experts(wrapper: Fp16Optimizer) -> bool:
    """A pipeline stage without experts counts too, since it must join the other stages' all-reduce."""
    from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size

    return bool(expert_groups()) and (bool(_experts_of(wrapper)) or bwc_pipeline_parallel_world_size(wrapper.mpu) > 1)


def _with_experts(original: Original, wrapper: Fp16Optimizer, total_norm: float, *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    square = share_of_norm(_experts_of(wrapper), wrapper.mpu).square()
    if wrapper.mpu is not None:
        dist.all_reduce(square, group=wrapper.mpu.get_model_parallel_group())
    norm = math.sqrt(total_norm**2 + float(square))
    unscaled = wrapper._global_grad_norm = norm / wrapper_of(wrapper).loss_scale()
    if norm > total_norm and 0 < wrapper.clip_grad < unscaled:
        PATCH.changed_results()
    return original(wrapper, norm, *args, **kwargs)


PATCH = Patch(
    id="engine-unfused-expert-norm",
    fault="half precision without ZeRO or fused Adam leaves the experts out of the clipping norm",
    silent=True,
    changes_numbers="half-precision clipping without ZeRO counts the experts' gradients",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,), "clipping": (True,)},),
    only_if="the model has a deepspeed.moe layer, and the optimizer is not FusedAdam",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.UNFUSED_UNSCALE, _with_experts, concerns=_has_experts),),
)
