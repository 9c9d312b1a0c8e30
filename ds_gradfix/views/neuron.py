"""One view of neuronx-distributed's `NxDPPModel`, for the releases with and without interleaved model chunks."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator, Protocol

if TYPE_CHECKING:
    import torch


class PipelineModel(Protocol):
    pipeline_parallel_size: int
    pipeline_parallel_rank: int
    training: bool
    shape_traced: bool
    local_module: torch.nn.Module
    local_stage_modules: list[torch.nn.Module]  # with model chunks
    shared_weights_name_to_pg: dict[str, Any]
    stage_id_to_output_count: dict[int, int]
    current_mb: int
    current_mb_stage_output: tuple[Any, int]
    mb_to_inputs_for_grads: Any  # read these two with `of_this_micro_batch`
    mb_to_outputs_for_grads: Any

    def _mark_step(self) -> None: ...


def chunk(model: PipelineModel) -> int | None:
    # Not getattr: the model passes unknown names on to the user's module.
    return vars(model).get("current_model_chunk")


def stage(model: PipelineModel) -> int:
    return int(model.pipeline_parallel_size * (chunk(model) or 0) + model.pipeline_parallel_rank)


def is_last_stage(model: PipelineModel) -> bool:
    return bool(stage(model) == model.pipeline_parallel_size * vars(model).get("virtual_pipeline_size", 1) - 1)


def stage_module(model: PipelineModel) -> Any:
    index = chunk(model)
    return model.local_module if index is None else model.local_stage_modules[index]


def of_this_micro_batch(model: PipelineModel, table: Any) -> list[Any]:
    return list((table if chunk(model) is None else table[chunk(model)]).get(model.current_mb, ()))


@contextlib.contextmanager
def intercepted(model: PipelineModel, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For one task, send calls of the model's own `send_op` or `recv_op` to `handler(original, ...)`."""
    original = getattr(model, name)
    setattr(model, name, lambda *args, **kwargs: handler(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(model, name, original)
