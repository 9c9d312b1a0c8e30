"""Stand-ins for the tensors at the two ends of a stage."""

from __future__ import annotations

from typing import Any

import torch

from .packing import is_small


class _Identity(torch.autograd.Function):
    """Unlike torch's own aliases, it lets a sparse gradient through."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def writable(leaf: torch.Tensor) -> torch.Tensor:
    """The received tensor in a form that a layer may change in place, which a leaf that needs a gradient is not."""
    if not leaf.requires_grad:
        return leaf
    return leaf.clone() if is_small(leaf) else _Identity.apply(leaf)


def without_data(output: torch.Tensor) -> torch.Tensor:
    """Stands for an output in the backward pass, so that its memory can be freed."""
    stand_in = torch.ops.aten._unsafe_view.default(output, output.shape)  # a true view would keep the output alive
    stand_in.data = output.new_empty_strided(output.shape, (0,) * output.dim())
    return stand_in
