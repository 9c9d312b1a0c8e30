"""The functions of Megatron-Core that patches handle."""

from ...registry import Seam

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_RANDOM = "megatron.core.tensor_parallel.random"
_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_BUCKET_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"

PLAIN_SCHEDULE = Seam(f"{_SCHEDULES}:forward_backward_pipelining_without_interleaving", optional=True)
INTERLEAVED_SCHEDULE = Seam(
    f"{_SCHEDULES}:forward_backward_pipelining_with_interleaving",
    order=("megatron-peers", "megatron-p2p-order", "megatron-overlap-unused"),
    optional=True,
)
BACKWARD_STEP = Seam(f"{_SCHEDULES}:backward_step", order=("megatron-frozen-stage", "megatron-missing-gradient"))
MULTIMODULE_BACKWARD_STEP = Seam(f"{_SCHEDULES}:backward_step_multimodule", optional=True)
FREE_OUTPUT = Seam(f"{_SCHEDULES}:deallocate_output_tensor")
BACKWARD_FROM_FREED = Seam(f"{_SCHEDULES}:custom_backward")

BATCHED_P2P = Seam(f"{_P2P}:_batched_p2p_ops", order=("megatron-view-output", "megatron-p2p-order"))
SINGLE_P2P = Seam(f"{_P2P}:_p2p_ops")
SEND_SHAPES = Seam(f"{_P2P}:_communicate_shapes", optional=True)  # up to 0.13
COMMUNICATOR_SEND_SHAPES = Seam(f"{_P2P}:P2PCommunicator._communicate_shapes", optional=True)

CHECKPOINT = Seam(f"{_RANDOM}:checkpoint")
FP8_CHECKPOINT = Seam("megatron.core.extensions.transformer_engine:te_checkpoint", optional=True)
SELECTIVE_CHECKPOINT = Seam(f"{_RANDOM}:CheckpointWithoutOutput.checkpoint")
DISCARD_OUTPUT = Seam(f"{_RANDOM}:CheckpointWithoutOutput.discard_output_and_register_recompute")

# The stages compare their copies before any of them skips the sum.
SUM_TIED = Seam(
    "megatron.core.distributed.finalize_model_grads:_allreduce_word_embedding_grads",
    order=("megatron-tied-disagreement", "megatron-frozen-tied"),
)

# The peers are confirmed after the first reduction, and before the ranks agree on an order.
_AROUND_PEERS = ("megatron-overlap-unused", "megatron-peers")
BUILD_DDP = Seam(f"{_DDP}.__init__", order=_AROUND_PEERS, optional=True)
FINISH_SYNC = Seam(f"{_DDP}.finish_grad_sync", order=_AROUND_PEERS, optional=True)
START_SYNC = Seam(f"{_DDP}.start_grad_sync")
CLEAR_BUFFERS = Seam(f"{_DDP}.zero_grad_buffer")
GRADIENT_READY = Seam(f"{_BUCKET_GROUP}.register_grad_ready")
LAUNCH_BUCKET_GROUP = Seam(f"{_BUCKET_GROUP}.start_grad_sync")
