"""Join a stage's outputs into the one from which `backward_step` starts."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from .....registry import Original
from ... import seams
from . import PATCH


class _Joined(torch.autograd.Function):
    """Hands each output its gradient. It reads no output, since the schedule may have freed them."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(1)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (None, *ctx.gradients)


def from_every_output(original: Original, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or not isinstance(args[0], list) or len(args[0]) < 2:
        return original(input_tensor, *args, **kwargs)
    outputs, gradients, *rest = args
    pairs = zip(outputs, gradients if isinstance(gradients, list) else [gradients])
    live = {at: pair for at, pair in enumerate(pairs) if pair[1] is not None and pair[0].requires_grad}
    if not any(at > 0 for at in live) or _passes_on_encoder_state(input_tensor, *args, **kwargs):
        return original(input_tensor, *args, **kwargs)
    with torch.enable_grad():
        joined = _Joined.apply([gradient for _, gradient in live.values()], *(output for output, _ in live.values()))
    PATCH.changed_results(on_every_rank=False)
    return original(input_tensor, [joined], [torch.ones_like(joined)], *rest, **kwargs)


def _passes_on_encoder_state(*args: Any, **kwargs: Any) -> bool:
    """Up to 0.13 a decoder stage's second output is its input, and `backward_step` adds that gradient by hand."""
    kind = seams.BACKWARD_STEP.by_name(args, kwargs).get("model_type")
    return getattr(kind, "name", "") == "encoder_and_decoder" and seams.BACKWARD_STEP.used("encoder_and_decoder")
