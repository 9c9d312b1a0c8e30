"""What the patches of the backward pass have in common."""

from __future__ import annotations

from typing import Any, Sequence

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
    """Autograd never calls the backward of a `Function` without such an input, whatever parameters it uses."""
    import torch

    return torch.is_grad_enabled() and not needs_gradient(tuple(inputs))
