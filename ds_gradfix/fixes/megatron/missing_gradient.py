"""Send zeros for a stage input that got no gradient, since the previous stage waits for one."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch


def _filled(received: Any, gradient: Any) -> Any:
    """`backward_step` has already refused an input that does not require a gradient, so zeros hide no lost flag."""
    if isinstance(gradient, dict):
        return {name: _filled(received[name], item) for name, item in gradient.items()}
    if isinstance(gradient, list):
        return [_filled(*pair) for pair in zip(received, gradient)]
    tensor = received[0] if isinstance(received, list) else received
    return tensor.new_zeros(tensor.shape) if gradient is None and tensor is not None else gradient


def _always_answer(original: Callable[..., Any], input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return _filled(input_tensor, original(input_tensor, *args, **kwargs))


def install(edits: Edits) -> None:
    from ._targets import core, expect_backward_step, expect_leading

    schedules = core("pipeline_parallel.schedules")
    expect_backward_step()
    edits.wrap(schedules, "backward_step", _always_answer)
    if hasattr(schedules, "backward_step_multimodule"):
        expect_leading(schedules, "backward_step_multimodule", ["input_tensor"], uses=["retain_grad"])
        edits.wrap(schedules, "backward_step_multimodule", _always_answer)


PATCH = Patch(
    id="megatron-missing-gradient",
    fault="a pipeline hangs when a stage's input gets no gradient",
    affected="",
    install=install,
    requires=("megatron-frozen-recompute",),
    only_if="in some micro-batch a stage detaches or ignores its input, or the loss is a constant",
)
