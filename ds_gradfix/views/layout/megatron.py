"""The layout of Megatron-Core's model chunks and optimizer."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import torch.distributed as dist
from megatron.core import parallel_state
from torch import nn

from ..megatron import optimizers_in
from . import (
    Holding,
    Identity,
    Layout,
    Piece,
    Placed,
    Sharing,
    Split,
    UnknownLayout,
    embedding_tables,
    lowest_rank,
    readable_parameters,
    whole,
)

_OPTIMIZERS = ("FP32Optimizer", "Float16OptimizerWithFloat16Params", "DistributedOptimizer")
_HIDING_GRADIENTS = (
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
    "defer_embedding_wgrad_compute",
    "enable_cuda_graph",
    "external_cuda_graph",
)


def members_of(optimizer: Any) -> list[Any]:
    """The optimizers of a chain, without those of ranks that train nothing."""
    return [each for each in optimizers_in(optimizer) if not getattr(each, "is_stub_optimizer", False)]


def stage_count(chunks: Sequence[Any]) -> int:
    return len(chunks) * int(parallel_state.get_pipeline_model_parallel_world_size())


def stage_of_chunk(index: int) -> int:
    """Virtual stages are dealt out to the ranks in turn."""
    return int(
        index * parallel_state.get_pipeline_model_parallel_world_size()
        + parallel_state.get_pipeline_model_parallel_rank()
    )


def sharing() -> Sharing:
    group = parallel_state.get_tensor_model_parallel_group()
    return Sharing(group if group.size() > 1 else None, parallel_state.get_context_parallel_world_size())


def layout_of(chunks: Mapping[str, Any], optimizer: Any) -> Layout:
    """`chunks` are by the prefix that their parameters' names get."""
    members = members_of(optimizer)
    for obstacle in _obstacles(list(chunks.values()), members):
        raise UnknownLayout(obstacle)
    placed = [each for index in range(len(chunks)) for each in _place(chunks, index)]
    parameters, first = [each.parameter for each in placed], next(iter(chunks.values()))
    if not parameters:
        raise UnknownLayout("a rank has no parameters")
    data_ranks = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    return Layout(
        placed,
        parameters[0].device,
        replicas=1 if first.config.calculate_per_token_loss else data_ranks,
        data_ranks=data_ranks,
        dtypes=frozenset(each.main_grad.dtype for each in parameters if hasattr(each, "main_grad")),
        masters=lambda: [holding for member in members for holding in _masters(member)],
        weights=lambda: list(map(whole, parameters)),
        gathers_late=bool(getattr(first.ddp_config, "overlap_param_gather", False)),
    )


def _obstacles(chunks: Sequence[Any], members: Sequence[Any]) -> Iterator[str]:
    for chunk in chunks:
        if type(chunk).__name__ not in ("DistributedDataParallel", "DDP") or not hasattr(chunk, "ddp_config"):
            yield f"a chunk is a {type(chunk).__name__}, not Megatron's DistributedDataParallel"
        yield from (
            f"{flag} writes gradients past autograd; turn it off for a check"
            for flag in _HIDING_GRADIENTS
            if _flag(chunk, flag)
        )
        if getattr(chunk.config, "cuda_graph_impl", "none") != "none":
            yield 'CUDA graphs write gradients past autograd; set cuda_graph_impl to "none" for a check'
    for member in members:
        if type(member).__name__ not in _OPTIMIZERS:
            yield f"the optimizer is a {type(member).__name__}, whose layout is not known"
        if _flag(member, "use_precision_aware_optimizer"):
            yield "use_precision_aware_optimizer keeps the master copies inside the optimizer; turn it off for a check"
    if not parallel_state.model_parallel_is_initialized():
        yield "the process groups are not those of parallel_state"
    data_ranks = parallel_state.get_data_parallel_group(with_context_parallel=True)
    if any(dist.get_world_size(getattr(c, "dp_cp_group", data_ranks)) != data_ranks.size() for c in chunks):
        yield "a chunk has process groups of its own"


def _flag(owner: Any, name: str) -> bool:
    return bool(getattr(owner.config, name, False))


def _masters(optimizer: Any) -> Iterator[Holding]:
    if hasattr(optimizer, "shard_fp32_groups"):
        groups = optimizer.model_fp32_groups + optimizer.model_float16_groups
        shards = optimizer.shard_fp32_groups + optimizer.shard_fp32_from_float16_groups
        for parameter, shard in _pairs(groups, shards):
            span = optimizer._get_model_param_range_map(parameter)["param"]
            yield Holding(shard, (Piece(id(parameter), span.start, 0, span.size),))
    elif hasattr(optimizer, "float16_groups"):
        groups = optimizer.fp32_from_fp32_groups + optimizer.float16_groups
        copies = optimizer.fp32_from_fp32_groups + optimizer.fp32_from_float16_groups
        yield from (whole(parameter, master) for parameter, master in _pairs(groups, copies))
    else:
        yield from map(whole, optimizer.get_parameters())


def _pairs(groups: Sequence[Any], others: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    return (pair for group, other in zip(groups, others) for pair in zip(group, other))


def _place(chunks: Mapping[str, Any], index: int) -> Iterator[Placed]:
    prefix, chunk = list(chunks.items())[index]
    stage = stage_of_chunk(index) if stage_count(list(chunks)) > 1 else None
    tables, shared = embedding_tables([chunk]), _shared_embedding(chunk) if stage is not None else None
    for name, parameter in readable_parameters({prefix: chunk}):
        family: tuple[str | int, ...] = (name, stage or 0)
        part, tied = parallel_state.get_tensor_model_parallel_rank(), True
        if parameter is shared:
            family = ("shared embedding",)
        elif getattr(parameter, "pipeline_parallel", False):
            family = ("on every stage", name[len(prefix) :])
        else:
            tied = False
        # By name too: without expert parallelism nothing marks an expert, whose ranks may still not be the others'.
        if not getattr(parameter, "allreduce", True) or "experts" in name.split("."):
            family += (parallel_state.get_expert_model_parallel_rank(),)
            part = lowest_rank(parallel_state.get_expert_data_parallel_group())
        identity, split = Identity(family, part, parameter.numel()), _split(chunk.config, parameter)
        yield Placed(name, parameter, identity, split, stage, tied, id(parameter) in tables)


def _split(config: Any, parameter: nn.Parameter) -> Split:
    if getattr(parameter, "average_gradients_across_tp_domain", False):
        return Split.AVERAGED
    if getattr(parameter, "tensor_model_parallel", False):
        return Split.SHARDS
    is_summed = config.sequence_parallel and getattr(parameter, "sequence_parallel", False)
    return Split.SUMMED if is_summed else Split.UNDECLARED


def _shared_embedding(chunk: nn.Module) -> nn.Parameter | None:
    """Stages share it for a tied output layer, and for multi-token prediction."""
    model: Any = next((each for each in chunk.modules() if hasattr(each, "shared_embedding_or_output_weight")), None)
    if model is None:
        return None
    embeds = getattr(model, "pre_process", False) or getattr(model, "mtp_process", False)
    predicts_ahead = embeds and getattr(model.config, "mtp_num_layers", None)
    is_shared = getattr(model, "share_embeddings_and_output_weights", False) or predicts_ahead
    return model.shared_embedding_or_output_weight() if is_shared else None
