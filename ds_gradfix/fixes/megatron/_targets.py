"""Find Megatron-Core's functions and read their arguments, both of which move from release to release."""

from __future__ import annotations

import importlib
from typing import Any, Iterable, Sequence

from ...registry import Unrecognised
from ...registry.shape import expect, parameters


def core(name: str) -> Any:
    """A module of `megatron.core`. Some are hidden, as attributes, behind a function of the same name."""
    return importlib.import_module(f"megatron.core.{name}")


def expect_leading(owner: Any, name: str, leading: Sequence[str], uses: Iterable[str] = ()) -> Any:
    """Like `expect`, for a handler that names the first parameters and passes them on by position."""
    function = expect(owner, name, takes=leading, uses=uses)
    if parameters(function)[: len(leading)] != list(leading):
        raise Unrecognised(f"the parameters of {name} do not start with {', '.join(leading)}")
    return function


def expect_backward_step() -> Any:
    leading = ["input_tensor", "output_tensor", "output_tensor_grad"]
    return expect_leading(core("pipeline_parallel.schedules"), "backward_step", leading, uses=["retain_grad"])


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, when the host must not wait for the GPU."""
    import torch

    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def as_list(value: Any) -> list[Any]:
    """Megatron passes one tensor, model chunk or process group either bare or in a list."""
    return value if isinstance(value, list) else [value]


def pipeline_groups(given: Any = None) -> list[Any]:
    """Up to 0.13, a rank of an encoder-decoder model can belong to several."""
    groups = core("parallel_state")._PIPELINE_MODEL_PARALLEL_GROUP if given is None else given
    return [] if groups is None else as_list(groups)


def groups_of_schedule(options: dict[str, Any]) -> list[Any]:
    """The pipeline groups of a schedule that was called with these keyword arguments."""
    return pipeline_groups(getattr(options.get("p2p_communicator"), "pp_group", None))
