"""The functions of DeepSpeed's half-precision wrappers that patches handle. Each order is outermost first."""

from ....registry import Seam, Target

FUSED = "deepspeed.runtime.fp16.fused_optimizer:FP16_Optimizer"
UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer"
BF16 = "deepspeed.runtime.bf16_optimizer:BF16_Optimizer"

# The fused step may run twice, and the scale must not grow in between.
FUSED_STEP = Seam(
    f"{FUSED}.step",
    order=("engine-fp16-scale-growth", "engine-fp16-fused-step", "engine-bf16-fused-skip", "engine-frozen-decay"),
)
FUSED_CREATE_STATE = Seam(f"{FUSED}.initialize_optimizer_states", optional=True)

UNFUSED_INIT = Seam(f"{UNFUSED}.__init__")
UNFUSED_STEP = Seam(f"{UNFUSED}.step", order=("pipeline-fp16-clip", "engine-fp16-scale-growth"))
UNFUSED_SHARED_NORM = Target(f"{UNFUSED}._shared_grads_norm")  # from 0.20.4
UNFUSED_CREATE_STATE = Seam(f"{UNFUSED}.initialize_optimizer_states", optional=True)
# The norm must be whole before anyone reports it.
UNFUSED_UNSCALE = Seam(
    f"{UNFUSED}.unscale_and_clip_grads",
    order=(
        "engine-unfused-expert-norm",
        "pipeline-fp16-clip",
        "engine-fp16-loss-scale",
        "engine-frozen-decay",
        "engine-sparse-unscale",
    ),
)
UNFUSED_LOAD = Seam(f"{UNFUSED}.load_state_dict")

BF16_EPILOGUE = Seam(f"{BF16}.backward_epilogue")
BF16_SCALE = Seam(f"{BF16}.scale_if_loss", optional=True)
BF16_STEP = Seam(
    f"{BF16}.step",
    order=("pipeline-bf16-clip", "engine-bf16-wrapper", "engine-bf16-norm-assertion", "engine-bf16-sums-step"),
)
BF16_NORM = Seam("deepspeed.runtime.bf16_optimizer:get_global_norm_of_tensors", aliased=False)
BF16_GRADS_FOR_NORM = Seam(f"{BF16}.get_grads_for_norm")
BF16_ADD_AT_ONCE = Seam(f"{BF16}.accumulate_hp_grads_and_remove_lp")
BF16_CLEAR = Seam(f"{BF16}.clear_lp_grads")
BF16_LINK = Seam(f"{BF16}._link_all_hp_params")

_ACCESSORS = "deepspeed.utils.tensor_fragment"
GET_GRADIENT = Seam(f"{_ACCESSORS}:safe_get_full_grad")
SET_GRADIENT = Seam(f"{_ACCESSORS}:safe_set_full_grad", optional=True)
UPDATE_GRADIENTS = Seam(f"{_ACCESSORS}:safe_update_full_grad_vectorized", optional=True)
