"""Megatron's fused kernels add a weight's gradient straight to `main_grad`, and hand autograd a dummy."""

from __future__ import annotations

from typing import Any

import torch


def may_be_fused(leaf: Any) -> bool:
    return hasattr(leaf, "grad_added_to_main_grad")


def is_a_dummy(leaf: Any) -> bool:
    """Of the gradient that autograd has for it. A tied weight's dummy is zeros, to which its other uses are added."""
    return getattr(leaf, "grad_added_to_main_grad", False) and not getattr(leaf, "zero_out_wgrad", False)


class FusedSum:
    """What one node adds to one weight's `main_grad`."""

    def __init__(self, weight: Any) -> None:
        self.weight = weight
        self._before: torch.Tensor | None = None

    def begin(self) -> None:
        self._before = self.weight.main_grad.clone()

    def added(self) -> torch.Tensor | None:
        before, self._before = self._before, None
        return None if before is None or not self.weight.grad_added_to_main_grad else self.weight.main_grad - before
