"""The functions of Megatron-Core that patches handle."""

from ...registry import Seam

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_RANDOM = "megatron.core.tensor_parallel.random"
_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_BUCKET_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_LANGUAGE = "megatron.core.models.common.language_module.language_module:LanguageModule"
_MOE = "megatron.core.transformer.moe"
_MULTI_TOKEN = "megatron.core.transformer.multi_token_prediction"

PLAIN_SCHEDULE = Seam(f"{_SCHEDULES}:forward_backward_pipelining_without_interleaving", optional=True)
INTERLEAVED_SCHEDULE = Seam(
    f"{_SCHEDULES}:forward_backward_pipelining_with_interleaving",
    order=("megatron-peers", "megatron-p2p-order", "megatron-overlap-unused"),
    optional=True,
)
_AROUND_THE_LOSS = (
    "megatron-uncounted-tokens",
    "megatron-context-token-count",
    "megatron-no-tokens",
    "megatron-router-per-token",
    "megatron-router-context-scale",
)
FORWARD_STEP = Seam(
    f"{_SCHEDULES}:forward_step",
    order=("megatron-router-token-count", *_AROUND_THE_LOSS),
)
FINISH_FORWARD = Seam(  # from 0.14
    f"{_SCHEDULES}:forward_step_calc_loss",
    order=("megatron-indexer-loss-scale", *_AROUND_THE_LOSS),
    optional=True,
)
BACKWARD_STEP = Seam(
    f"{_SCHEDULES}:backward_step",
    order=("megatron-second-output", "megatron-frozen-stage", "megatron-missing-gradient"),
)
NODE_BACKWARD = Seam("megatron.core.pipeline_parallel.utils:ScheduleNode.default_backward_func")
MULTIMODULE_BACKWARD_STEP = Seam(f"{_SCHEDULES}:backward_step_multimodule", optional=True)
FREE_OUTPUT = Seam(f"{_SCHEDULES}:deallocate_output_tensor")
BACKWARD_FROM_FREED = Seam(f"{_SCHEDULES}:custom_backward")

BATCHED_P2P = Seam(f"{_P2P}:_batched_p2p_ops", order=("megatron-view-output", "megatron-p2p-order"))
SINGLE_P2P = Seam(f"{_P2P}:_p2p_ops")
SEND_SHAPES = Seam(f"{_P2P}:_communicate_shapes", optional=True)  # up to 0.13
COMMUNICATOR_SEND_SHAPES = Seam(f"{_P2P}:P2PCommunicator._communicate_shapes", optional=True)
COMMUNICATE = Seam(f"{_P2P}:_communicate", optional=True)  # up to 0.13
COMMUNICATOR_COMMUNICATE = Seam(f"{_P2P}:P2PCommunicator._communicate", optional=True)

SUM_OVER_SHARDS = Seam("megatron.core.tensor_parallel.mappings:_reduce")

# frozen-recompute looks into the checkpointed function, so it comes before recompute-bias wraps that function.
CHECKPOINT = Seam(f"{_RANDOM}:checkpoint", order=("megatron-frozen-recompute", "megatron-recompute-bias"))
FP8_CHECKPOINT = Seam("megatron.core.extensions.transformer_engine:te_checkpoint", optional=True)
SELECTIVE_CHECKPOINT = Seam(f"{_RANDOM}:CheckpointWithoutOutput.checkpoint")
DISCARD_OUTPUT = Seam(f"{_RANDOM}:CheckpointWithoutOutput.discard_output_and_register_recompute")

# The stages compare their copies before any of them skips the sum.
SUM_TIED = Seam(
    "megatron.core.distributed.finalize_model_grads:_allreduce_word_embedding_grads",
    order=("megatron-tied-disagreement", "megatron-frozen-tied"),
)
SUM_NORMS = Seam("megatron.core.distributed.finalize_model_grads:_allreduce_layernorm_grads")
SET_UP_EMBEDDINGS = Seam(f"{_LANGUAGE}.setup_embeddings_and_output_layer")

LANGUAGE_LOSS = Seam(f"{_LANGUAGE}.compute_language_model_loss", aliased=False)
CROSS_ENTROPY = tuple(  # it has moved in 0.21
    Seam(f"megatron.core.{place}.cross_entropy:_VocabParallelCrossEntropy.forward", optional=True, aliased=False)
    for place in ("tensor_parallel", "ops.loss")
)
LOAD_SCHEDULER = Seam("megatron.core.optimizer_param_scheduler:OptimizerParamScheduler.load_state_dict", aliased=False)

BUILD_MOE_LAYER = Seam(f"{_MOE}.moe_layer:MoELayer.__init__")
SEQUENCE_LOSS = Seam(f"{_MOE}.router:TopKRouter._apply_seq_aux_loss")
Z_LOSS_OF = Seam(f"{_MOE}.moe_utils:z_loss_func")
BALANCE_LOSS_OF = Seam(f"{_MOE}.moe_utils:switch_load_balancing_loss_func")
SEQUENCE_LOSS_OF = Seam(f"{_MOE}.moe_utils:sequence_load_balancing_loss_func", optional=True)
INDEXER_BACKWARD = Seam(
    "megatron.core.transformer.experimental_attention_variant.dsa:DSAIndexerLossAutoScaler.backward"
)

ROLL = Seam(
    f"{_MULTI_TOKEN}:roll_tensor",
    order=("megatron-mtp-per-token", "megatron-mtp-no-tokens", "megatron-mtp-context-count"),
)
MULTI_TOKEN_BLOCK = Seam(f"{_MULTI_TOKEN}:MultiTokenPredictionBlock.forward")  # computes the losses up to 0.13
POSTPROCESS = Seam(
    "megatron.core.models.gpt.gpt_model:GPTModel._postprocess",
    order=("megatron-mtp-per-token", "megatron-mtp-context-count"),
    optional=True,
)

# The gathers end before a reduction begins. The peers are confirmed after the first reduction, and before the ranks
# agree on the order of the reductions.
_OVERLAPS = ("megatron-overlap-gather", "megatron-overlap-unused")
_BEFORE_THE_BUFFERS = (
    "megatron-average-in-collective",
    "megatron-expert-bias-sum",
    "megatron-expert-groups",
    "megatron-expert-norm",
    "megatron-sinks-norm",
    "megatron-uninitialized-norm",
)
BUILD_DDP = Seam(f"{_DDP}.__init__", order=(*_BEFORE_THE_BUFFERS, *_OVERLAPS, "megatron-peers"), optional=True)
DDP_FORWARD = Seam(f"{_DDP}.forward", order=_OVERLAPS)
FINISH_SYNC = Seam(f"{_DDP}.finish_grad_sync", order=(*_OVERLAPS, "megatron-peers"), optional=True)
START_SYNC = Seam(f"{_DDP}.start_grad_sync", order=_OVERLAPS)
CLEAR_BUFFERS = Seam(f"{_DDP}.zero_grad_buffer")
GRADIENT_READY = Seam(f"{_BUCKET_GROUP}.register_grad_ready", order=_OVERLAPS)
LAUNCH_BUCKET_GROUP = Seam(f"{_BUCKET_GROUP}.start_grad_sync")
FINISH_GATHER = Seam(f"{_BUCKET_GROUP}.finish_param_sync")
