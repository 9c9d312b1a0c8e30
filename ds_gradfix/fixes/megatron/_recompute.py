"""Keep a checkpointed function in the autograd graph when none of its inputs requires a gradient."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Sequence

import torch

from ...registry.shape import layers

Function = Callable[..., Any]
# Walking a whole transformer block for each of its layers would be slow. A stale entry costs time or memory only.
_parameters: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()


def drops_out_of_graph(inputs: Sequence[Any]) -> bool:
    """Autograd never calls the backward of a `Function` without such an input, whatever parameters it uses."""
    return torch.is_grad_enabled() and not any(torch.is_tensor(item) and item.requires_grad for item in inputs)


def checkpoint_in_graph(checkpoint: Function, function: Function, inputs: Sequence[Any], **options: Any) -> Any:
    """`checkpoint(function, *inputs, **options)`, except that the parameters of `function` get their gradients."""
    if not drops_out_of_graph(inputs):
        return checkpoint(function, *inputs, **options)
    if _looks_frozen(function):
        return function(*inputs, **options)  # saves no activations if the guess is right, and trains if it is wrong

    def with_anchor(*arguments: Any, **keywords: Any) -> Any:
        outputs = function(*arguments[:-1], **keywords)
        prepare = _differentiable if torch.is_grad_enabled() else _not_a_parameter
        return tuple(map(prepare, outputs)) if isinstance(outputs, tuple) else prepare(outputs)

    device = next((item.device for item in inputs if torch.is_tensor(item)), None)
    return checkpoint(with_anchor, *inputs, torch.empty(0, device=device, requires_grad=True), **options)


def _not_a_parameter(output: Any) -> Any:
    """An MLP returns its bias. Autograd would make that very parameter an output of the checkpoint, and loop."""
    return output.detach() if isinstance(output, torch.nn.Parameter) else output


def _differentiable(output: Any) -> Any:
    """The recomputation is followed by a backward pass from its outputs, even if it met no trainable parameter."""
    is_constant = torch.is_tensor(output) and output.is_floating_point() and not output.requires_grad
    return output.detach().requires_grad_() if is_constant else output


def _looks_frozen(function: Function) -> bool:
    """Whether the modules that the function is, belongs to or closes over have nothing to train."""
    held = [function, getattr(function, "__self__", None)]
    for layer in layers(function):
        held += [cell.cell_contents for cell in getattr(layer, "__closure__", None) or () if _is_filled(cell)]
    modules = [item for item in held if isinstance(item, torch.nn.Module)]
    for module in modules:
        if module not in _parameters:
            _parameters[module] = list(module.parameters())
    return bool(modules) and not any(weight.requires_grad for module in modules for weight in _parameters[module])


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False
