"""One view of `NxDPPModel` for the releases with and without interleaved model chunks."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from typing import Any, Callable, Iterator

from ...registry import NotNeeded


def pipeline_module(name: str) -> Any:
    if importlib.util.find_spec("neuronx_distributed.pipeline") is None:
        raise NotNeeded("this release has no pipeline")
    return importlib.import_module(f"neuronx_distributed.pipeline.{name}")


def chunk(model: Any) -> int | None:
    # Not getattr: the model passes unknown names on to the user's module.
    return vars(model).get("current_model_chunk")


def stage(model: Any) -> int:
    return int(model.pipeline_parallel_size * (chunk(model) or 0) + model.pipeline_parallel_rank)


def is_last_stage(model: Any) -> bool:
    return bool(stage(model) == model.pipeline_parallel_size * vars(model).get("virtual_pipeline_size", 1) - 1)


def stage_module(model: Any) -> Any:
    return model.local_module if chunk(model) is None else model.local_stage_modules[chunk(model)]


def of_this_micro_batch(model: Any, table: Any) -> list[Any]:
    return list((table if chunk(model) is None else table[chunk(model)]).get(model.current_mb, ()))


@contextlib.contextmanager
def intercepted(model: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For one task, send calls of the model's own `send_op` or `recv_op` to `handler(original, ...)`."""
    original = getattr(model, name)
    setattr(model, name, lambda *args, **kwargs: handler(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(model, name, original)
