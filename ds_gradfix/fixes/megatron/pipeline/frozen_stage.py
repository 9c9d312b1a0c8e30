"""Skip the backward pass of a pipeline stage whose output needs no gradient."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.megatron import as_list
from .. import seams
from ..backward import expect_backward_step


def _probe() -> None:
    if "requires_grad" in seams.BACKWARD_STEP.words():
        raise NotNeeded("backward_step already tests requires_grad")
    expect_backward_step()


def _skip_constant_output(
    original: Original, input_tensor: Any, output_tensor: Any, output_tensor_grad: Any, *args: Any, **kwargs: Any
) -> Any:
    outputs, gradients = as_list(output_tensor), as_list(output_tensor_grad)
    # Without a pipeline, a constant loss still raises, as it does in plain PyTorch.
    has_neighbour = any(tensor is not None for tensor in as_list(input_tensor) + gradients)
    if has_neighbour and not outputs[0].requires_grad:
        # A backward pass through a leaf does nothing, and the rest of the step runs as usual.
        leaf = outputs[0].new_zeros(1).float().requires_grad_()
        output_tensor, output_tensor_grad = [leaf, *outputs[1:]], [leaf.new_zeros(1), *gradients[1:]]
        PATCH.acted()
    return original(input_tensor, output_tensor, output_tensor_grad, *args, **kwargs)


PATCH = Patch(
    id="megatron-frozen-stage",
    fault="backward crashes on a pipeline stage whose output needs no gradient",
    affected="<0.12.0",
    # Without these, the crash would become an untrained stage or a hang.
    requires=("megatron-frozen-recompute", "megatron-missing-gradient"),
    configs=({"pipeline_stages": (2, 3)},),
    only_if="the first pipeline stage is frozen, or the loss of some micro-batch is a constant",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD_STEP, _skip_constant_output),),
)
