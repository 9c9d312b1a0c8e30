"""The functions of DeepSpeed's engine that patches handle. Each order is outermost first."""

from ....registry import Seam, Target

ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_HOOK_MANAGER = "deepspeed.runtime.utils:OutputBackwardHookManager"

INIT = Seam(
    f"{ENGINE}.__init__",
    order=(
        "engine-lifetime",
        "backward-pass",
        "zero-stage3-diverging-ranks",
        "engine-autotp-replicated",
        "engine-muon-shards",
        "engine-unreached-weights",
        "engine-muon-update",
        "engine-written-weights",
        "zero-muon-update",
    ),
)
CONFIGURE_MODEL = Seam(f"{ENGINE}._configure_distributed_model", order=("engine-lifetime", "zero-stage3-uncast-head"))
CONFIGURE_OPTIMIZER = Seam(f"{ENGINE}._configure_optimizer", order=("engine-empty-group", "engine-thawed-weights"))
NAME_SCHEDULER = Seam(f"{ENGINE}._scheduler_from_config")
BROADCAST_MODEL = Seam(f"{ENGINE}._broadcast_model")
DESTROY = Seam(f"{ENGINE}.destroy")

# `passes.follow` alone handles these, and patches listen for its events.
BACKWARD = Seam(f"{ENGINE}.backward")
AUTOGRAD_BACKWARD = Seam("torch.autograd:backward")
AUTOGRAD_GRAD = Seam("torch.autograd:grad")
PROLOGUE = Seam(f"{ENGINE}._backward_prologue")
EPILOGUE = Seam(f"{ENGINE}._backward_epilogue")
REDUCE = Seam(f"{ENGINE}.allreduce_gradients")
STEP = Seam(f"{ENGINE}.step")

SCALE = Target(f"{ENGINE}.scale")
DIVIDE_AT_OUTPUT = Seam(f"{ENGINE}._backward_prologue_per_tensor")
POST_HOOK = Seam(f"{ENGINE}._backward_post_hook")
REDUCE_IN_BUCKETS = Seam(f"{ENGINE}.buffered_allreduce_fallback")
TAKE_STEP = Seam(
    f"{ENGINE}._take_model_step",
    order=(
        "backward-pass",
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
MAKE_OUTPUT_HOOK = Seam(f"{_HOOK_MANAGER}._make_backward_hook")
