"""Small autograd nodes for the two ends of a stage."""

from __future__ import annotations

from typing import Any

import torch

from .packing import is_small


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, keep_data: bool) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach() if keep_data else tensor.new_empty(()).expand(tensor.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return gradient, None


def writable(leaf: torch.Tensor) -> torch.Tensor:
    """The received tensor in a form that a layer may change in place, which a leaf that needs a gradient is not."""
    if not leaf.requires_grad:
        return leaf
    return leaf.clone() if is_small(leaf) else _Identity.apply(leaf, True)


def without_data(output: torch.Tensor) -> torch.Tensor:
    """Stands for an output in the backward pass, so that its memory can be freed."""
    return _Identity.apply(output, False)
