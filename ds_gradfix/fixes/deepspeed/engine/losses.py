"""Arithmetic on the loss that is handed to `DeepSpeedEngine.backward`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def has_graph(loss: Any) -> bool:
    """Anything else is left to DeepSpeed, whose assertion says what is wrong with it."""
    return getattr(loss, "grad_fn", None) is not None


def divided(loss: torch.Tensor, divisor: int) -> torch.Tensor:
    """A new tensor of fp32 or wider, since a loss scale need not fit in half precision."""
    import torch

    with torch.enable_grad():
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) / divisor
