"""Send zeros back for a boundary tensor that the loss does not depend on, but never for a graph that was cut."""

from __future__ import annotations

from typing import Any

from ...errors import BoundaryError
from ...registry import Handler, Original, Patch
from ...views.neuron import PipelineModel, of_this_micro_batch, stage
from . import seams


def _probe() -> None:
    seams.expect_a_pipeline()
    seams.SEND_GRADIENTS.expect(uses=["mb_to_inputs_for_grads", "Backward sending grads, but get None"])


def _cut(model: PipelineModel, cause: str) -> BoundaryError:
    return BoundaryError(
        f"stage {stage(model)} has no gradient to send back, because the autograd graph was cut: {cause}. "
        "Zeros in its place would leave the earlier stages untrained."
    )


def _send_gradients(original: Original, model: PipelineModel) -> Any:
    inputs = of_this_micro_batch(model, model.mb_to_inputs_for_grads)
    for position, tensor in enumerate(inputs):
        if not tensor.requires_grad:
            raise _cut(model, f"its differentiable input {position} lost requires_grad when it was received")
        if not tensor.is_leaf and not tensor.retains_grad:
            raise _cut(model, f"its differentiable input {position} is not a leaf, so autograd keeps no gradient there")
    unused = [tensor for tensor in inputs if tensor.grad is None]
    if unused and len(unused) == len(inputs):
        raise _cut(model, "backward reached none of its inputs; look for detach(), no_grad() or a bare collective")
    for tensor in unused:
        PATCH.acted()
        tensor.grad = tensor.new_zeros(tensor.shape)
    return original(model)


PATCH = Patch(
    id="neuron-unused-input",
    fault="backward crashes when a stage ignores one of the differentiable tensors that it receives",
    requires=("neuron-single-output",),
    only_if="the model is a pipeline, and the loss does not depend on some tensor that crosses between stages",
    probe=_probe,
    handlers=(Handler(seams.SEND_GRADIENTS, _send_gradients),),
)
