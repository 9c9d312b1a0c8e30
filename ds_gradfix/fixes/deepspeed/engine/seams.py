"""The functions of DeepSpeed's engine that patches handle. Each order is outermost first."""

from ....registry import Seam

ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_HOOK_MANAGER = "deepspeed.runtime.utils:OutputBackwardHookManager"
# What the script has cleared must be gone before any other handler sees the next pass.
_SETTLE_LAST_PASS = ("zero-failed-backward", "zero-cleared-gradients")

INIT = Seam(
    f"{ENGINE}.__init__",
    order=(
        "engine-lifetime",
        "zero-failed-backward",
        "engine-direct-backward",
        "zero-stage3-diverging-ranks",
        "engine-autotp-replicated",
        "engine-muon-update",
        "engine-written-weights",
        "zero-muon-update",
    ),
)
CONFIGURE_MODEL = Seam(f"{ENGINE}._configure_distributed_model")
DESTROY = Seam(f"{ENGINE}.destroy")

BACKWARD = Seam(
    f"{ENGINE}.backward",
    order=(
        *_SETTLE_LAST_PASS,
        "engine-direct-backward",
        "engine-repeated-reduction",
        "engine-unscaled-backward",
        "pipeline-gas-average",
        "engine-no-sync-scale",
        "engine-fp16-loss-scale",
        "engine-backward-prologue",
        "engine-accumulation-scale",  # innermost: it must see the very tensor from which the pass starts
        "zero-joint-backward",
    ),
)
SCALE = Seam(f"{ENGINE}.scale")
PROLOGUE = Seam(
    f"{ENGINE}._backward_prologue",
    order=(
        *_SETTLE_LAST_PASS,
        "zero-bucket-order",
        "engine-unscaled-backward",
        "single-prologue",
        "zero-stage3-leaf-gradients",
        "engine-direct-backward",
        "engine-repeated-reduction",
    ),
)
DIVIDE_AT_OUTPUT = Seam(f"{ENGINE}._backward_prologue_per_tensor")
POST_HOOK = Seam(f"{ENGINE}._backward_post_hook")
EPILOGUE = Seam(
    f"{ENGINE}._backward_epilogue", order=("zero-cleared-gradients", "engine-bf16-reduce-order", "zero-failed-backward")
)
REDUCE = Seam(
    f"{ENGINE}.allreduce_gradients", order=(*_SETTLE_LAST_PASS, "engine-direct-backward", "zero-joint-backward")
)
REDUCE_IN_BUCKETS = Seam(f"{ENGINE}.buffered_allreduce_fallback")
STEP = Seam(
    f"{ENGINE}.step", order=("engine-lifetime", *_SETTLE_LAST_PASS, "engine-direct-backward", "zero-joint-backward")
)
TAKE_STEP = Seam(
    f"{ENGINE}._take_model_step",
    order=(
        "engine-lifetime",
        "engine-repeated-reduction",
        "engine-unscaled-backward",
        "engine-bf16-zero-grad",
        "engine-autocast-loss-scale",
        "engine-autocast-overflow",
        "engine-muon-update",
        "engine-thawed-weights",
        "engine-written-weights",
        "zero-muon-update",
    ),
)

HOOK_OUTPUTS = Seam(f"{_HOOK_MANAGER}.register_hooks_on_outputs")
# A pass that trains nothing must not reach the hook that runs the prologue.
MAKE_OUTPUT_HOOK = Seam(f"{_HOOK_MANAGER}._make_backward_hook", order=("engine-autograd-grad", "output-hooks"))
AUTOGRAD_BACKWARD = Seam(
    "torch.autograd:backward",
    order=(
        "zero-failed-backward",
        "engine-direct-backward",
        "zero-stage3-repeated-gradient",
        "zero-stage3-retained-graph",
    ),
)
