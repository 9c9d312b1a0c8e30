"""Make the fused half-precision wrapper measure the experts' gradients, and not their weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import FusedOptimizer
from ..norms.seams import FUSED_UNSCALE
from ..precision.seams import FUSED_STEP
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    FUSED_STEP.expect(uses=["expert_grads_for_norm", seams.NORM.name])
    operands = FUSED_STEP.operands()
    appended = operands[operands.index("is_moe_param_group") : operands.index("has_executed_step")]
    if "fp32_groups_flat" not in appended:
        raise NotNeeded("FP16_Optimizer.step collects the experts' gradients")


def _of_gradients(
    original: Original,
    non_expert_norm: Any,
    mpu: Any,
    expert_tensors: dict[str, list[torch.Tensor]],
    norm_type: Any = 2,
) -> Any:
    """Replace each weight by its gradient. Other callers pass gradients, which have no `.grad` and so stay."""
    gradients = {
        name: [each if each.grad is None else each.grad for each in tensors] for name, tensors in expert_tensors.items()
    }
    return original(non_expert_norm, mpu, gradients, norm_type)


def _report(original: Original, wrapper: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
    if wrapper.clip_grad > 0:
        PATCH.changed_results()
    else:
        PATCH.acted()
    return original(wrapper, *args, **kwargs)


PATCH = Patch(
    id="engine-fused-expert-norm",
    fault="half precision with fused Adam and no ZeRO takes the experts' part of the norm from their weights",
    affected="<0.19.8",
    silent=True,
    changes_numbers="with fused Adam and no ZeRO, the norm holds the experts' gradients in place of their weights",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,), "clipping": (True,)},),
    only_if='the model has a deepspeed.moe layer, and the optimizer is FusedAdam, which "Adam" in the config chooses',
    probe=_probe,
    handlers=(
        Handler(seams.NORM, _of_gradients),
        Handler(FUSED_UNSCALE, _report, concerns=lambda wrapper: wrapper.has_moe_layers),
    ),
)
