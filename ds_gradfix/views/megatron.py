"""The parts of Megatron-Core's objects that the patches use, over all releases."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Collection, Mapping, Protocol, TypeVar

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

Item = TypeVar("Item")
_REDUCED_OVER = (
    "data_parallel_group",
    "intra_distributed_optimizer_instance_group",
    "inter_distributed_optimizer_instance_group",
)


class ParallelConfig(Protocol):
    use_ring_exchange_p2p: bool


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


class Communicator(Protocol):
    """From 0.14."""

    config: ParallelConfig
    pp_group: ProcessGroup


class Chunk(Protocol):
    """One rank's part of a language model, without its wrappers."""

    share_embeddings_and_output_weights: bool

    def shared_embedding_or_output_weight(self) -> torch.nn.Parameter | None: ...


class SelectiveCheckpoint(Protocol):
    def checkpoint(self, run_function: Any, *inputs: Any) -> Any: ...


class Bucket(Protocol):
    grad_data: torch.Tensor


class BucketGroup(Protocol):
    buckets: list[Bucket]
    params: Collection[torch.nn.Parameter]
    is_last_microbatch: bool
    grad_reduce_handle: object | None

    def start_grad_sync(self, *args: Any, **kwargs: Any) -> None: ...


class GatheredGroup(BucketGroup, Protocol):
    """A bucket group under `overlap_param_gather`."""

    param_gather_dispatched: bool
    param_gather_handle: object | None

    def start_param_sync(self, *args: Any, **kwargs: Any) -> None: ...
    def finish_param_sync(self, skip_next_bucket_dispatch: bool = False) -> None: ...


class DataParallelConfig(Protocol):
    overlap_grad_reduce: bool


class DataParallel(Protocol):
    module: torch.nn.Module
    ddp_config: DataParallelConfig
    bucket_groups: list[BucketGroup]
    expert_parallel_bucket_groups: list[BucketGroup]


def bucket_groups_by_kind(model: DataParallel) -> list[list[BucketGroup]]:
    """The experts' and then the dense ones, of those kinds that the model has. Before 0.9 it has none."""
    kinds = (getattr(model, name, []) for name in ("expert_parallel_bucket_groups", "bucket_groups"))
    return [groups for groups in kinds if groups]


def process_groups_of(bucket_group: BucketGroup) -> list[ProcessGroup]:
    found = (getattr(bucket_group, name, None) for name in _REDUCED_OVER)
    return [group for group in found if group is not None]


def as_list(value: Item | list[Item]) -> list[Item]:
    """Megatron passes one tensor, model chunk or process group either bare or in a list."""
    return value if isinstance(value, list) else [value]


def _global_group(name: str) -> Any:
    """The getters assert that the group exists."""
    return getattr(importlib.import_module("megatron.core.parallel_state"), name)


def embedding_group(given: ProcessGroup | None = None) -> ProcessGroup | None:
    return _global_group("_EMBEDDING_GROUP") if given is None else given


def pipeline_groups(given: ProcessGroup | None = None) -> list[ProcessGroup]:
    """Up to 0.13, a rank of an encoder-decoder model can belong to several."""
    groups = _global_group("_PIPELINE_MODEL_PARALLEL_GROUP") if given is None else given
    return [] if groups is None else as_list(groups)


def groups_of_schedule(options: Mapping[str, Any]) -> list[ProcessGroup]:
    """The pipeline groups of a schedule that was called with these keyword arguments."""
    return pipeline_groups(getattr(options.get("p2p_communicator"), "pp_group", None))


def unwrapped(model: torch.nn.Module) -> Chunk:
    utils = importlib.import_module("megatron.core.utils")
    return utils.get_attr_wrapped_model(model, "pre_process", return_model_obj=True)


def optimizers_in(optimizer: Any) -> list[Any]:
    """The members of a chain, at any depth, or the optimizer itself."""
    links = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if links is None else [member for link in links for member in optimizers_in(link)]
