"""The layout of a DeepSpeed engine or pipeline."""

from __future__ import annotations

import functools
import sys
from typing import Any, Iterator

import torch
import torch.distributed as dist
from packaging.version import Version

from ..engine import COMPRESSING_OPTIMIZERS
from ..wrappers import scatters_gradients, uses_deepcompile
from ..wrappers.stage3 import partition_of
from ..zero import travels_in
from . import (
    Holding,
    Identity,
    Layout,
    Placed,
    Sharing,
    Split,
    UnknownLayout,
    embedding_tables,
    full_numel,
    lowest_rank,
    readable_parameters,
    whole,
)
from .deepspeed_masters import Optimizers

_PLACEHOLDER = "_gradfix_placeholder"  # the parameters that keep an idle stage's optimizer alive


def ranks_of(engine: Any) -> dist.ProcessGroup | None:
    """The group of all ranks that take the engine's steps together."""
    return engine.seq_data_parallel_group if engine.mp_world_size == 1 else None


def sharing_of(engine: Any) -> Sharing:
    from deepspeed.utils.bwc import bwc_tensor_model_parallel_group

    stages = _grid(engine).pipe_parallel_size if engine.pipeline_parallelism else 1
    group = bwc_tensor_model_parallel_group(engine.mpu) if engine.mp_world_size > stages else None
    return Sharing(group, int(engine.sequence_parallel_size))


def layout_of(engine: Any, optimizers: Optimizers) -> Layout:
    for obstacle in _obstacles(engine, optimizers):
        raise UnknownLayout(obstacle)
    placed = list(_place(engine, optimizers))
    parameters = [each.parameter for each in placed]
    data_ranks = dist.get_world_size(engine.seq_data_parallel_group) / engine.sequence_parallel_size
    # Both make ZeRO-3 gather the weights in a lower precision than it keeps them in.
    gathers_exactly = not (_is_on(engine, "zero_quantized_weights") or _is_on(engine, "torch_autocast_enabled"))

    def outside_the_optimizer() -> list[Holding]:
        held = set(map(id, optimizers.parameters()))
        return [whole(parameter) for parameter in parameters if id(parameter) not in held]

    return Layout(
        placed,
        torch.device(engine.device),
        replicas=data_ranks * _averaged_parts(engine) if getattr(engine, "gradient_average", True) else 1,
        data_ranks=int(data_ranks),
        dtypes=frozenset(_dtypes(engine, optimizers)),
        masters=optimizers.masters,
        weights=lambda: list(map(functools.partial(_weights, gathers_exactly), parameters)),
        only_clipped=tuple if optimizers.is_wrapped else outside_the_optimizer,
        drops_frozen=optimizers.is_wrapped,
        steps_in_parts=bool(engine.zero_optimization_stage()) and len(optimizers.masters()) > 1,
    )


def _is_on(engine: Any, feature: str) -> bool:
    """False on the releases that lack the feature."""
    return hasattr(type(engine), feature) and bool(getattr(engine, feature)())


def _obstacles(engine: Any, optimizers: Optimizers) -> Iterator[str]:
    inner = type(optimizers.inner[0]).__name__
    if inner in COMPRESSING_OPTIMIZERS:
        yield f"{inner} reduces the gradients itself"
    if optimizers.hides_muons_gradients(engine):
        yield (
            "DeepSpeed makes Muon's update before the check can read the clipped gradient; leave zero-muon-update on, "
            "or turn clipping off for a check"
        )
    if any(getattr(engine.optimizer, flag, False) for flag in ("fused_adam_legacy", "fused_lamb_legacy")):
        yield f"{inner} takes its gradients as arguments"
    if _is_on(engine, "zero_quantized_gradients"):
        yield "zero_quantized_gradients changes the gradients on purpose; turn it off for a check"
    if uses_deepcompile(engine):
        yield "DeepCompile reduces the gradients inside the compiled graph; turn compile.deepcompile off for a check"
    if _is_on(engine, "amp_enabled"):
        yield "Apex AMP keeps master copies of its own"
    if getattr(engine.optimizer, "swap_optimizer", False):
        yield "the master copies are swapped to NVMe; offload them to the CPU for a check"
    if vars(engine).get("_replicated_kv_reducers"):
        yield "some tensor-parallel ranks share key and value heads"
    if engine.has_moe_layers and engine.mp_world_size > (
        _grid(engine).pipe_parallel_size if engine.pipeline_parallelism else 1
    ):
        yield "the model has both experts and tensor parallelism"
    if engine.mp_world_size > 1 and engine.mp_world_size * engine.seq_dp_world_size != dist.get_world_size():
        yield "the model is parallel over only some of the job's ranks"


def _averaged_parts(engine: Any) -> int:
    """Of a sequence. Their gradients are added, but older ZeRO-3 takes a mean, which scripts make up for."""
    is_older = Version(sys.modules["deepspeed"].__version__).release < (0, 20, 2)
    return int(engine.sequence_parallel_size) if is_older and scatters_gradients(engine) else 1


def _dtypes(engine: Any, optimizers: Optimizers) -> Iterator[torch.dtype]:
    yield engine.get_data_types()[1]  # of the sums over micro-batches
    yield engine.communication_data_type
    for parameter in optimizers.parameters():
        yield parameter.dtype
        yield travels_in(parameter)


def _weights(gathers_exactly: bool, parameter: Any) -> Holding:
    if not hasattr(parameter, "ds_tensor") or (gathers_exactly and parameter.ds_status.name == "AVAILABLE"):
        return whole(parameter)
    piece = partition_of(parameter)
    return Holding(parameter.ds_tensor, (piece,) if parameter.ds_tensor.numel() >= piece.length else ())


def _named(engine: Any, optimizers: Optimizers) -> Iterator[tuple[str, Any]]:
    yield from (pair for pair in readable_parameters({"": engine.module}) if not pair[0].startswith(_PLACEHOLDER))
    in_model = set(map(id, engine.module.parameters()))
    outside = (each for each in optimizers.parameters() if id(each) not in in_model and full_numel(each))
    yield from ((f"(parameter {number} outside the model)", each) for number, each in enumerate(outside))


def _place(engine: Any, optimizers: Optimizers) -> Iterator[Placed]:
    tables, is_pipeline = embedding_tables([engine.module]), engine.pipeline_parallelism
    tied = _tied_weights(engine.module) if is_pipeline else {}
    part = _grid(engine).get_slice_parallel_rank() if is_pipeline else lowest_rank(engine.seq_data_parallel_group)
    for name, parameter in _named(engine, optimizers):
        stage = _stage_of(engine, name) if is_pipeline else None
        family: tuple[str | int, ...] = tied.get(id(parameter)) or (name, stage or 0)
        if not getattr(parameter, "allreduce", True):  # an expert's
            family += (lowest_rank(engine.expert_data_parallel_group[parameter.group_name]),)
        is_shard = any(getattr(parameter, mark, False) for mark in ("model_parallel", "tensor_model_parallel"))
        identity, split = Identity(family, part, full_numel(parameter)), Split.SHARDS if is_shard else Split.UNDECLARED
        yield Placed(name, parameter, identity, split, stage, id(parameter) in tied, id(parameter) in tables)


def _tied_weights(module: Any) -> dict[int, tuple[str | int, ...]]:
    names: dict[int, tuple[str | int, ...]] = {}
    for key, tie in module.tied_comms.items():
        attributes = tie["weight_attr"]
        for attribute in [attributes] if isinstance(attributes, str) else attributes:
            names[id(functools.reduce(getattr, attribute.split("."), tie["module"]))] = ("tied", key, attribute)
    return names


def _grid(engine: Any) -> Any:
    """The module's, since the engine may still be under construction."""
    return engine.module.mpu()


def stage_count(engine: Any) -> int:
    return int(_grid(engine).pipe_parallel_size) * len(getattr(engine.module, "phase_bounds", [0]))


def stage_in_phase(engine: Any, phase: int) -> int:
    """Each rank of DualPipeV has two stages: its own in phase 0, and its mirror image in phase 1."""
    stage = int(_grid(engine).get_stage_id())
    return stage_count(engine) - 1 - stage if phase else stage


def _stage_of(engine: Any, name: str) -> int:
    layer, bounds = name.partition(".")[0], getattr(engine.module, "phase_bounds", None)
    return stage_in_phase(engine, int(bool(bounds and layer.isdigit() and int(layer) >= bounds[1][0])))
