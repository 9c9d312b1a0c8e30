"""Let `clip_grad_norm_` measure a number in place of a gradient that it would mishandle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable

from .._overrides import Overridden

if TYPE_CHECKING:
    import torch

TAKES = ["parameters", "max_norm", "norm_type", "mpu"]


def listed(parameters: Any) -> list[Any]:
    """`clip_grad_norm_` takes one tensor or an iterable."""
    return [parameters] if hasattr(parameters, "grad") else list(parameters)


def measuring(parameter: torch.Tensor, size: torch.Tensor, **marks: Any) -> Overridden:
    """A stand-in that counts in the norm wherever the parameter would, with `size` for its gradient."""
    return Overridden(parameter, grad=size.reshape(1), **marks)


def clip_alike(gradients: Iterable[torch.Tensor], norm: torch.Tensor, max_norm: float) -> bool:
    """Scale as `clip_grad_norm_` has scaled the rest, and say whether that changed them.

    Reading `norm` costs little: DeepSpeed has just waited for the device, to copy `max_norm` there.
    """
    if norm <= max_norm - 1e-6:
        return False
    factor = max_norm / (norm.reshape(()) + 1e-6)
    for gradient in gradients:
        gradient.detach().mul_(factor.to(gradient.device))
    return True
