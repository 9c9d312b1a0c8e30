"""The parts of tensor_parallel's objects that the patches use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Pattern, Protocol

if TYPE_CHECKING:
    import torch

StateAction = Callable[..., "torch.Tensor"]  # given a whole weight and `rank`, it returns that rank's part


class SplitConfig(Protocol):
    state_rules: dict[Pattern[str], StateAction]
    attr_rules: dict[Pattern[str], Any]


class SplitLayer(Protocol):
    """Stands in a shard for a module that has input or output rules."""

    tp_wrapped_module: torch.nn.Module
    input_actions: dict[int | str, Any]
    output_actions: dict[int | str, Any]
    forward: Callable[..., Any]


def state_rule(config: SplitConfig, parameter_name: str) -> StateAction | None:
    return next((action for pattern, action in config.state_rules.items() if pattern.search(parameter_name)), None)


def unsharded_name(name: str) -> str:
    return name.replace("tp_wrapped_module.", "")
