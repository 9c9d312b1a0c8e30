"""The functions that measure or average gradients, or decide to skip a step. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE
from ..pipeline.seams import PIPELINE
from ..precision.seams import FUSED
from ..stage3.seams import OPTIMIZER as _STAGE3
from ..zero.seams import OPTIMIZER as _ZERO

ZERO_NORM = Seam(f"{_ZERO}.scaled_global_norm")
ZERO_HOST_NORM = Seam(
    f"{_ZERO}.complete_grad_norm_calculation_for_cpu_offload",
    order=("zero-nonfinite-norm", "zero-offload-edited-norm", "speed-offload-waits"),
)
ZERO_MARK_NORM = Seam(
    "deepspeed.runtime.zero.stage_1_and_2:mask_nan_or_inf_with_val_inplace", optional=True, aliased=False
)
ZERO_HAS_OVERFLOW = Seam(f"{_ZERO}.has_overflow", order=("zero-stage1-overflow", "speed-offload-waits"))
ZERO_STATE = Seam(f"{_ZERO}.state_dict")
ZERO_SET_GRADIENT = Seam(
    "deepspeed.utils.tensor_fragment:set_full_hp_grad",
    order=("engine-bf16-edited-gradient", "zero-offload-edited-norm"),
    optional=True,
)

STAGE3_NORMS = Seam(f"{_STAGE3}._get_norm_groups")
STAGE3_CHECK_OVERFLOW = Seam(f"{_STAGE3}._overflow_check_and_loss_scale_update")
STAGE3_STATE = Seam(f"{_STAGE3}._rigid_state_dict")
_SETTERS = ("engine-direct-backward", "zero-offload-edited-norm")
STAGE3_SET_GRADIENT = Seam(f"{_STAGE3}.set_fp32_grad_for_param", order=_SETTERS)
STAGE3_SET_LOCAL_GRADIENT = Seam(f"{_STAGE3}.set_local_grad_for_param", order=_SETTERS)
STAGE3_UPDATE_GRADIENTS = Seam(f"{_STAGE3}.update_fp32_grad_for_param_vectorized", optional=True)

FUSED_UNSCALE = Seam(f"{FUSED}.unscale_and_clip_grads", order=("engine-bf16-fused-skip", "engine-fused-expert-norm"))
CLIP_NORM_BY_HAND = Seam("torch.nn.utils.clip_grad:clip_grad_norm_")
CLIP_VALUES_BY_HAND = Seam("torch.nn.utils.clip_grad:clip_grad_value_")
REDUCE_SPARSE = Seam(f"{ENGINE}.sparse_allreduce")
PIPELINE_STEP = Seam(f"{PIPELINE}._exec_optimizer_step")
