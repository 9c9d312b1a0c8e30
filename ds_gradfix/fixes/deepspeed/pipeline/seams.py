"""The functions of DeepSpeed's pipelines that patches handle. Each order is outermost first."""

from ....registry import Seam

PIPELINE = "deepspeed.runtime.pipe.engine:PipelineEngine"
_DUAL = "deepspeed.runtime.pipe.dualpipev:DualPipeVEngine"
_MODULE = "deepspeed.runtime.pipe.module:PipelineModule"

INIT = Seam(f"{PIPELINE}.__init__", order=("pipeline-boundary", "engine-lifetime"))  # confirm the peers, then connect
CONFIGURE_OPTIMIZER = Seam(f"{PIPELINE}._configure_optimizer")
RUN_SCHEDULE = Seam(f"{PIPELINE}._exec_schedule", order=("pipeline-shortcuts", "pipeline-boundary"))
RESET_SHAPES = Seam(f"{PIPELINE}.reset_activation_shape")

FORWARD = Seam(f"{PIPELINE}._exec_forward_pass")
BACKWARD = Seam(
    f"{PIPELINE}._exec_backward_pass",
    order=(
        "pipeline-boundary",  # outermost: it puts in place the gradients that the others read
        "pipeline-single-backward",
        "pipeline-fp32-sums",
        "pipeline-direct-backward",
    ),
)
SEND_ACTIVATIONS = Seam(f"{PIPELINE}._exec_send_activations")
RECEIVE_ACTIVATIONS = Seam(f"{PIPELINE}._exec_recv_activations")
SEND_GRADIENTS = Seam(f"{PIPELINE}._exec_send_grads")
RECEIVE_GRADIENTS = Seam(f"{PIPELINE}._exec_recv_grads")
REDUCE_TIED = Seam(f"{PIPELINE}._exec_reduce_tied_grads", order=("pipeline-tied-gradients", "pipeline-idle-stage"))
REDUCE_REPLICAS = Seam(f"{PIPELINE}._reduce_non_expert_gradients")

DIVIDE_AT_OUTPUT = Seam(f"{PIPELINE}._backward_prologue_per_tensor")
START_TIMERS = Seam(f"{PIPELINE}._start_timers")

DUAL_FORWARD = Seam(f"{_DUAL}._exec_forward_pass", optional=True)
DUAL_BACKWARD = Seam(f"{_DUAL}._exec_backward_pass", optional=True)
DUAL_SEND_ACTIVATIONS = Seam(f"{_DUAL}._exec_send_activations", optional=True)
DUAL_RECEIVE_ACTIVATIONS = Seam(f"{_DUAL}._exec_recv_activations", optional=True)
DUAL_SEND_GRADIENTS = Seam(f"{_DUAL}._exec_send_grads", optional=True)
DUAL_RECEIVE_GRADIENTS = Seam(f"{_DUAL}._exec_recv_grads", optional=True)
DUAL_COMMIT = Seam(f"{_DUAL}._exec_commit_p2p", optional=True)

MODULE_FORWARD = Seam(f"{_MODULE}.forward")
CLIP = Seam(
    "deepspeed.runtime.utils:clip_grad_norm_",
    order=(
        "engine-sparse-clip",
        "engine-expert-clip",
        "engine-clip-norm-type",
        "pipeline-clip-norm",
        "engine-clip-no-gradients",
    ),
    via=("deepspeed.runtime.engine:DeepSpeedEngine.clip_fp32_gradients",),
)
PRINT_INTERVAL = Seam(f"{PIPELINE}.steps_per_print", aliased=False)
CONNECT_TIED = Seam(f"{_MODULE}._index_tied_modules")
BROADCAST_TIED = Seam(f"{_MODULE}._synchronize_tied_weights")
LIST_TIED = Seam(f"{_MODULE}.get_tied_weights_and_groups")
SUM_TIED = Seam(f"{_MODULE}.allreduce_tied_weight_gradients")
