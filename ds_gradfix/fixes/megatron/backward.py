"""What the patches of the backward pass have in common."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from . import seams


def expect_backward_step() -> None:
    leading = ["input_tensor", "output_tensor", "output_tensor_grad"]
    seams.BACKWARD_STEP.expect(starts_with=leading, uses=["retain_grad"])


def needs_gradient(values: Any) -> bool:
    """For a function's inputs or outputs: one value, or a tuple of them."""
    import torch

    items = values if isinstance(values, tuple) else (values,)
    return any(torch.is_tensor(item) and item.requires_grad for item in items)


def drops_out_of_graph(inputs: Sequence[Any]) -> bool:
    """Autograd never calls a `Function`'s backward if no input needs a gradient, whatever parameters it uses."""
    import torch

    return torch.is_grad_enabled() and not needs_gradient(tuple(inputs))


def each_output(change: Callable[[Any], Any], outputs: Any) -> Any:
    return tuple(map(change, outputs)) if isinstance(outputs, tuple) else change(outputs)


def without_parameters(outputs: Any) -> Any:
    """An MLP returns its bias. Autograd would make that very parameter an output of the checkpoint, and loop."""
    import torch

    return each_output(lambda output: output.detach() if isinstance(output, torch.nn.Parameter) else output, outputs)
