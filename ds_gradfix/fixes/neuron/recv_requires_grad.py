"""Give a received tensor the `requires_grad` that its sender declared."""

from __future__ import annotations

from typing import Any

from ...registry import Handler, NotNeeded, Original, Patch
from ...views.neuron import PipelineModel, intercepted
from . import seams


def _probe() -> None:
    seams.expect_a_pipeline()
    seams.RECEIVE.expect(takes=["tensor_meta"], uses=["all_reduce"])
    if "requires_grad_" in seams.RECEIVE.words():
        raise NotNeeded("recv_from restores requires_grad itself")
    seams.RECEIVE_INPUTS.expect(uses=["recv_op"])


def _receive(original: Original, tensor_meta: Any, *args: Any, **kwargs: Any) -> Any:
    tensor = original(tensor_meta, *args, **kwargs)
    if tensor_meta.requires_grad and not tensor.requires_grad:
        PATCH.acted()
        tensor.requires_grad_()
    return tensor


def _receive_inputs(original: Original, model: PipelineModel) -> Any:
    """A model stores `recv_from` as `recv_op` when it is built, which may have been before the patch."""
    with intercepted(model, "recv_op", _receive):
        return original(model)


PATCH = Patch(
    id="neuron-recv-requires-grad",
    fault="a tensor received from the previous stage loses requires_grad, so backward crashes",
    affected="<0.7.0",
    only_if="the model is a pipeline and torch-xla is 2.1",
    probe=_probe,
    handlers=(Handler(seams.RECEIVE, _receive), Handler(seams.RECEIVE_INPUTS, _receive_inputs)),
)
