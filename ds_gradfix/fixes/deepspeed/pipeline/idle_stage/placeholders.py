"""Keep every optimizer group of a pipeline alive on every stage, with a parameter that nothing uses.

DeepSpeed's optimizer wrappers flatten each group, which fails if it is empty, and run one collective across the
stages for each, which hangs if a stage has fewer.
"""

from __future__ import annotations

from typing import Any, cast

import torch

from .....errors import GradfixError
from .....peers.agreement import Agreement
from .....registry import Field, Original
from .....views.parameter import Param
from .....views.pipeline import PipelineEngine
from .....views.wrappers import wrapper_of
from ...engine.lifetime import confirm_peers
from . import PATCH

NAME = "_gradfix_placeholder"  # checkpoints hold this name
_EMPTY, _FROZEN, _TRAINS = "012"
# The parameters that were frozen when a wrapper took over the optimizer, which has dropped them.
_LEFT_OUT: Field[list[torch.Tensor]] = Field(PATCH.id, lambda engine: [])


def _state(parameters: list[torch.Tensor]) -> str:
    return _TRAINS if any(p.requires_grad and p.numel() for p in parameters) else _FROZEN if parameters else _EMPTY


def _is_wrapped(engine: PipelineEngine) -> bool:
    return bool(engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled())


def _put_placeholder_in(engine: PipelineEngine, group: dict[str, Any], index: int) -> None:
    dtype = torch.half if engine.fp16_enabled() else torch.bfloat16 if engine.bfloat16_enabled() else torch.float
    # Large enough for each replica's partition to hold a part of it.
    placeholder = torch.nn.Parameter(torch.zeros(4 * engine.dp_world_size, dtype=dtype, device=engine.device))
    cast(Param, placeholder).ds_pipe_replicated = False
    # On the pipeline itself, so it is in none of the layers' checkpoint files.
    engine.module.register_parameter(f"{NAME}_{index}", placeholder)
    engine.param_names[placeholder] = f"{NAME}_{index}"
    group["params"] = [placeholder]  # without the frozen ones, which some wrappers would decay


def _fill(engine: PipelineEngine, groups: list[dict[str, Any]]) -> None:
    """A group that is empty on all stages is left for DeepSpeed to remove, so that checkpoints stay as they were."""
    states = "".join(_state(group["params"]) for group in groups)
    stages = engine.module.topology().get_axis_list("data", engine.mpu.get_data_parallel_rank())
    agreement = Agreement(PATCH.id, states or _EMPTY, stages)
    if set(states) <= {_TRAINS}:
        return
    confirm_peers(engine)  # a stage without this patch would never answer
    everyone = agreement.wait("build its optimizer").statements().values()
    least_that_needs_one = _FROZEN if engine.zero_optimization() or engine.bfloat16_enabled() else _TRAINS
    for index, group in enumerate(groups):
        if states[index] != _TRAINS and any(other[index : index + 1] >= least_that_needs_one for other in everyone):
            _put_placeholder_in(engine, group, index)
            PATCH.acted()


def _as_groups(parameters: list[Any]) -> list[dict[str, Any]]:
    if not parameters or not isinstance(parameters[0], dict):
        return [{"params": parameters}]
    return [{**g, "params": [g["params"]] if torch.is_tensor(g["params"]) else list(g["params"])} for g in parameters]


def configure_optimizer(
    original: Original, engine: PipelineEngine, client_optimizer: Any, model_parameters: Any
) -> None:
    offered: list[torch.Tensor] = []

    def fill(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if _is_wrapped(engine) and engine.module.num_stages > 1:
            offered.extend(parameter for group in groups for parameter in group["params"])
            _fill(engine, groups)
        return groups

    def build_and_fill(parameters: Any) -> Any:
        optimizer = client_optimizer(parameters)
        fill(optimizer.param_groups)
        return optimizer

    if hasattr(client_optimizer, "param_groups"):
        fill(client_optimizer.param_groups)
        original(engine, client_optimizer, model_parameters)
    elif client_optimizer is not None:
        # torch refuses an empty list of parameters, but not an empty group.
        original(engine, build_and_fill, list(model_parameters or ()) or [{"params": []}])
    else:
        listed = list(model_parameters or ())
        groups = fill(_as_groups(listed))
        original(engine, None, listed if listed and groups[0]["params"] is listed else groups)
    wrapper = wrapper_of(engine.optimizer)
    held = set(map(id, wrapper.parameters() if wrapper.wraps else ()))
    _LEFT_OUT.set(engine, [p for p in offered if held and not p.requires_grad and id(p) not in held])


def refuse_thawed_parameters(original: Original, engine: PipelineEngine) -> Any:
    for parameter in _LEFT_OUT.of(engine):
        if parameter.requires_grad:
            raise GradfixError(
                f"{engine.param_names.get(parameter, 'a parameter')} was frozen when DeepSpeed wrapped the optimizer "
                "for ZeRO or half precision, so it would never be updated. Build a new engine after unfreezing it."
            )
    return original(engine)
