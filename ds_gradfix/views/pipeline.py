"""The parts of DeepSpeed's pipeline engine that the patches use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, Protocol, cast

from .engine import Engine
from .parameter import Param

if TYPE_CHECKING:
    import torch

InstructionTable = Dict[type, Callable[..., None]]


class PipeSchedule(Protocol):
    micro_batches: int
    stages: int
    stage_id: int

    def __iter__(self) -> Iterator[list[Any]]: ...


class Grid(Protocol):
    def stage_to_global(self, stage_id: int) -> int: ...
    def get_slice_parallel_group(self) -> torch.distributed.ProcessGroup: ...
    def get_model_parallel_group(self) -> torch.distributed.ProcessGroup: ...


class EngineTimers(Protocol):
    backward_timers: list[str]


class PipelineModule(Protocol):
    num_stages: int
    forward_funcs: list[Callable[..., Any]]
    activation_checkpoint_interval: int
    activation_checkpoint_func: Callable[..., Any]

    def parameters(self) -> Iterator[torch.nn.Parameter]: ...
    def register_parameter(self, name: str, parameter: torch.nn.Parameter) -> None: ...
    def topology(self) -> Any: ...
    def get_tied_weights_and_groups(self) -> list[tuple[Param, torch.distributed.ProcessGroup]]: ...


class PipelineEngine(Engine, Protocol):
    module: PipelineModule  # type: ignore[assignment]  # a protocol cannot extend a class
    grid: Grid
    stage_id: int
    num_stages: int
    pipe_buffers: dict[str, list[Any]]
    grad_layer: Any  # the gradients for the next backward instruction
    is_pipe_partitioned: bool
    is_grad_partitioned: bool
    using_bf16_optimizer: bool
    engine_timers: EngineTimers
    _INSTRUCTION_MAP: InstructionTable

    def is_first_stage(self) -> bool: ...
    def is_last_stage(self) -> bool: ...


class DualPipeEngine(PipelineEngine, Protocol):
    """Each rank has two stages, or phases. The pipeline turns around on the last rank."""

    _active_phase: object  # 0 or 1 during a forward or backward instruction

    def _is_last_rank(self) -> bool: ...
    def _phase1_buffer(self, buffer_id: int) -> int: ...


def as_dual_pipe(engine: PipelineEngine) -> DualPipeEngine | None:
    return cast(DualPipeEngine, engine) if hasattr(type(engine), "_phase1_buffer") else None
