"""Give a received tensor the `requires_grad` that its sender declared."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch
from ._pipeline import intercepted, pipeline_module


def _receive(original: Callable[..., Any], tensor_meta: Any, *args: Any, **kwargs: Any) -> Any:
    tensor = original(tensor_meta, *args, **kwargs)
    return tensor.requires_grad_() if tensor_meta.requires_grad and not tensor.requires_grad else tensor


def _receive_inputs(original: Callable[..., Any], model: Any) -> Any:
    """A model keeps the function that it found when it was built, perhaps before the patch."""
    with intercepted(model, "recv_op", _receive):
        return original(model)


def install(edits: Edits) -> None:
    from ...registry.shape import expect, words

    comm, model_class = pipeline_module("comm"), pipeline_module("model").NxDPPModel
    if "requires_grad_" in words(expect(comm, "recv_from", takes=["tensor_meta"], uses=["all_reduce"])):
        raise NotNeeded("recv_from restores requires_grad itself")
    expect(model_class, "_fwd_preprocess_task", uses=["recv_op"])
    edits.wrap(comm, "recv_from", _receive)
    edits.wrap(model_class, "_fwd_preprocess_task", _receive_inputs)


PATCH = Patch(
    id="neuron-recv-requires-grad",
    fault="a tensor received from the previous stage loses requires_grad, so backward crashes",
    affected="<0.7.0",
    fixed_in="0.7.0",
    install=install,
    upstream=(
        "https://github.com/aws-neuron/neuronx-distributed/issues/19",
        "https://github.com/pytorch/xla/issues/6319",
    ),
    only_if="the model is a pipeline and torch-xla is 2.1",
)
