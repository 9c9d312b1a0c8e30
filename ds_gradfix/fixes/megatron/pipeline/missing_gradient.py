"""Send zeros for a stage input that got no gradient, since the previous stage waits for one."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch
from .. import seams
from ..backward import expect_backward_step


def _probe() -> None:
    expect_backward_step()
    if seams.MULTIMODULE_BACKWARD_STEP.exists():
        seams.MULTIMODULE_BACKWARD_STEP.expect(starts_with=["input_tensor"], uses=["retain_grad"])


def _filled(received: Any, gradient: Any) -> Any:
    """`backward_step` has already refused an input that does not require a gradient, so zeros hide no lost flag."""
    if isinstance(gradient, dict):
        return {name: _filled(received[name], item) for name, item in gradient.items()}
    if isinstance(gradient, list):
        return [_filled(*pair) for pair in zip(received, gradient)]
    tensor = received[0] if isinstance(received, list) else received
    if gradient is not None or tensor is None:
        return gradient
    PATCH.acted()
    return tensor.new_zeros(tensor.shape)


def _always_answer(original: Original, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return _filled(input_tensor, original(input_tensor, *args, **kwargs))


PATCH = Patch(
    id="megatron-missing-gradient",
    fault="a pipeline hangs when a stage's input gets no gradient",
    requires=("megatron-frozen-recompute",),
    configs=({"pipeline_stages": (2, 3)},),
    only_if="in some micro-batch a stage detaches or ignores its input, or the loss is a constant",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD_STEP, _always_answer), Handler(seams.MULTIMODULE_BACKWARD_STEP, _always_answer)),
)
