"""The functions of ZeRO stages 1 and 2 that patches handle. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE

_MODULE = "deepspeed.runtime.zero.stage_1_and_2"
OPTIMIZER = f"{_MODULE}:DeepSpeedZeroOptimizer"

REGISTER_HOOK = Seam("deepspeed.utils.torch:register_grad_hook")

# A parameter's gradients must have been added up before it takes its turn.
ARRIVAL = Seam(
    f"{OPTIMIZER}.reduce_ready_partitions_and_remove_grads", order=("zero-gradient-twice", "zero-bucket-order")
)
END_OF_PASS = Seam(
    f"{OPTIMIZER}.overlapping_partition_gradients_reduce_epilogue", order=("zero-gradient-twice", "zero-bucket-order")
)
FILL_BUCKET = Seam(
    f"{OPTIMIZER}.reduce_independent_p_g_buckets_and_remove_grads",
    order=("zero-autocast-buckets", "zero-fp32-sums-average", "zero-overlap-hook-streams", "zero-joint-backward"),
)
REDUCE_LOOSE = Seam(f"{OPTIMIZER}.buffered_reduce_fallback")
SPLIT_BY_DTYPE = Seam(f"{_MODULE}:split_half_float_double")

# Sums that an earlier pass has finished must be back in place before anyone asks whether a sum has begun.
EPILOGUE = Seam(
    f"{OPTIMIZER}.independent_gradient_partition_epilogue",
    order=("zero-many-backwards", "zero-offload-unused", "zero-accumulation", "zero-stage1-recount", "zero-fp32-sums"),
)
FLAT_PARTITION = Seam(f"{OPTIMIZER}.get_flat_partition", order=("zero-many-backwards", "zero-muon-update"))
KEEP_GRADIENT = Seam(
    f"{OPTIMIZER}.copy_grads_in_partition", order=("zero-fp32-sums", "zero-many-backwards", "zero-offload-unused")
)
ADD_ON_HOST = Seam(
    f"{OPTIMIZER}.async_accumulate_grad_in_cpu_via_gpu", order=("zero-fp32-sums", "zero-offload-accumulation")
)
RESET_HOST = Seam(f"{OPTIMIZER}.reset_cpu_buffers", order=("zero-offload-unused", "speed-offload-waits"))

STEP = Seam(
    f"{OPTIMIZER}.step",
    order=(
        "zero-autocast-scaler",
        "zero-lost-hooks",
        "zero-bucket-order",
        "zero-many-backwards",
        "zero-offload-unused",
        "zero-stage1-recount",
        "engine-zero-scale-growth",
        "zero-nonfinite-norm",
    ),
)
BF16_INIT = Seam("deepspeed.runtime.bf16_optimizer:BF16_Optimizer.__init__")
LIST_FROZEN = Seam(f"{ENGINE}._get_zero_frozen_param_attributes")
FLATTEN = Seam(f"{OPTIMIZER}.flatten_dense_tensors_aligned")
COUNT_USED = Seam(
    "deepspeed.runtime.utils:count_used_parameters_in_backward", order=("zero-hook-count", "speed-hook-count")
)
