"""The functions of ZeRO stage 3 that patches handle. Each order is outermost first."""

from ....registry import Seam

OPTIMIZER = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator"
OFFLOAD = "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload"
INIT_CONTEXT = "deepspeed.runtime.zero.partition_parameters:Init"

INIT = Seam(
    f"{OPTIMIZER}.__init__",
    order=(
        "zero-stage3-uncast-head",
        "zero-stage3-leaf-gradients",
        "zero-stage3-lockstep",
        "zero-stage3-empty-module",
        "zero-stage3-gather-order",
        "zero-stage3-object-outputs",
    ),
)
FIND_GRADIENT = Seam(f"{OPTIMIZER}._get_fp32_grad_state_partition", optional=True)

START_PASS = Seam(
    f"{COORDINATOR}.reset_step",
    order=("zero-stage3-lockstep", "zero-stage3-diverging-ranks", "zero-stage3-borrowed-weight"),
)
ENTER_MODULE = Seam(f"{COORDINATOR}.trace_prologue", order=("zero-stage3-empty-module", "zero-stage3-lockstep"))
GATHER = Seam(
    f"{COORDINATOR}._PartitionedParameterCoordinator__all_gather_params",
    order=(
        "zero-stage3-lockstep",
        "zero-stage3-diverging-ranks",
        "zero-stage3-empty-module",
        "zero-stage3-gather-order",
    ),
)
# Called just before a module's parameter is gathered on its own, because code outside that module has read it.
READ_FROM_OUTSIDE = Seam(
    "deepspeed.runtime.zero.parameter_offload:register_external_parameter",
    order=("zero-stage3-diverging-ranks", "zero-stage3-lockstep", "zero-stage3-leaf-gradients"),
    aliased=False,
)
GATHER_SEVERAL = Seam(f"{INIT_CONTEXT}._allgather_params_coalesced")

# Lockstep goes first, so that ranks that have diverged get its error and not one about a symptom.
REDUCE = Seam(
    f"{OPTIMIZER}._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads",
    order=("zero-stage3-lockstep", "zero-gradient-twice", "zero-stage3-diverging-ranks", "zero-stage3-bucket-count"),
)
KEEP_GRADIENTS = Seam(f"{OPTIMIZER}.partition_grads")
EPILOGUE = Seam(
    f"{OPTIMIZER}.independent_gradient_partition_epilogue",
    order=("zero-stage3-leaf-gradients", "zero-stage3-sums", "zero-stage3-diverging-ranks"),
)
ZERO_GRAD = Seam(f"{OPTIMIZER}.zero_grad", order=("zero-stage3-sums", "zero-stage3-diverging-ranks"))

BEFORE_STEP = Seam(
    f"{OPTIMIZER}._pre_step", order=("zero-stage3-leaf-gradients", "zero-stage3-sums", "zero-stage3-lockstep")
)
STEP = Seam(
    f"{OPTIMIZER}.step",
    order=("zero-stage3-diverging-ranks", "zero-autocast-scaler", "zero-lost-hooks", "engine-zero-scale-growth"),
)
BEGIN_GATHERING = Seam("deepspeed.runtime.zero.partition_parameters:GatheredParameters.__enter__")
END_GATHERING = Seam("deepspeed.runtime.zero.partition_parameters:GatheredParameters.__exit__")
HOOK_MODULE = Seam(f"{OFFLOAD}._register_deepspeed_module")
BEFORE_GATHER = Seam(f"{INIT_CONTEXT}._ensure_availability_of_partitioned_params")
WAIT_FOR_FETCH = Seam("deepspeed.runtime.zero.partition_parameters:AllReduceCoalescedHandle.wait", aliased=False)
_COALESCED = "deepspeed.runtime.comm.coalesced_collectives"
REDUCE_QUANTIZED = Seam(f"{_COALESCED}:all_to_all_quant_reduce")
REDUCE_QUANTIZED_WITH_FEEDBACK = Seam(f"{_COALESCED}:all_to_all_loco_quant_reduce", optional=True)
