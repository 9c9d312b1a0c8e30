"""The parts of Megatron-Core's model config and of its parameter gathers that the patches use, over all releases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Protocol

from .megatron import BucketGroup

if TYPE_CHECKING:
    import torch


class ModelConfig(Protocol):
    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    context_parallel_size: int
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int  # from 0.10
    num_attention_heads: int
    num_moe_experts: int | None
    moe_token_dispatcher_type: str
    moe_router_load_balancing_type: str | list[str]
    moe_aux_loss_coeff: float | list[float]
    moe_z_loss_coeff: float | None
    calculate_per_token_loss: bool
    deallocate_pipeline_outputs: bool
    grad_scale_func: Callable[[torch.Tensor], torch.Tensor] | None


class GatheredGroup(BucketGroup, Protocol):
    """A bucket group under `overlap_param_gather`."""

    param_gather_dispatched: bool
    param_gather_handle: object | None

    def start_param_sync(self, *args: Any, **kwargs: Any) -> None: ...

    def finish_param_sync(self, skip_next_bucket_dispatch: bool = False) -> None: ...
