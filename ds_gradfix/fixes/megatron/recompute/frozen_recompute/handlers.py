"""Keep a checkpointed function in the autograd graph when none of its inputs requires a gradient."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from .....registry import Field, Original
from .....registry.shape import closed_over, layers
from ...backward import drops_out_of_graph, each_output, needs_gradient, without_parameters
from . import PATCH

Function = Callable[..., Any]
# Walking a whole transformer block for each of its layers would be slow. A stale list costs time or memory only.
_PARAMETERS = Field(PATCH.id, lambda module: list(module.parameters()))


def _keep_in_graph(setting_count: int, original: Original, *args: Any, **options: Any) -> Any:
    """For a checkpoint that takes the function, `setting_count` settings, and then the function's inputs."""
    settings, inputs = args[1 : 1 + setting_count], args[1 + setting_count :]
    if len(args) <= setting_count or not drops_out_of_graph(inputs):  # a call by keyword passes no inputs
        return original(*args, **options)
    function = args[0]
    if _looks_frozen(function):  # a plain call saves no activations if it is frozen, and still trains if it is not
        return _noted(function(*inputs, **options))

    def with_anchor(*arguments: Any, **keywords: Any) -> Any:
        outputs = function(*arguments[:-1], **keywords)
        if torch.is_grad_enabled():
            return each_output(_differentiable, _noted(outputs))
        return without_parameters(outputs)

    device = next((item.device for item in inputs if torch.is_tensor(item)), None)
    return original(with_anchor, *settings, *inputs, torch.empty(0, device=device, requires_grad=True), **options)


checkpoint, fp8_checkpoint = functools.partial(_keep_in_graph, 1), functools.partial(_keep_in_graph, 3)


def _noted(outputs: Any) -> Any:
    """No input needs a gradient, so an output that does has met a parameter that stock leaves untrained."""
    if needs_gradient(outputs):
        PATCH.changed_results(on_every_rank=False)
    return outputs


def _differentiable(output: Any) -> Any:
    """The recomputation is followed by a backward pass from its outputs, even if it met no trainable parameter."""
    is_constant = torch.is_tensor(output) and output.is_floating_point() and not output.requires_grad
    return output.detach().requires_grad_() if is_constant else output


def _looks_frozen(function: Function) -> bool:
    """Whether the modules that the function is, belongs to or closes over have nothing to train."""
    held = [function, getattr(function, "__self__", None)]
    held += [item for layer in layers(function) for item in closed_over(layer)]
    modules = [item for item in held if isinstance(item, torch.nn.Module)]
    return bool(modules) and not any(weight.requires_grad for module in modules for weight in _PARAMETERS.of(module))
