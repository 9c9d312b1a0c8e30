"""Leave a stage's output allocated if its memory is not its own to free."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch

_SENT = ("tensor_send_next", "tensor_send_prev")


def _free_if_owned(original: Callable[..., Any], out: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    # A leaf is the stage's own input or a parameter. Shrinking it would shrink its gradient too.
    if torch.is_tensor(out) and (out._base is not None or (out.is_leaf and out.requires_grad)):
        return None
    return original(out, *args, **kwargs)


def _backward_from_any_output(original: Callable[..., Any], output: Any, grad_output: Any) -> Any:
    import torch

    return original(output, grad_output) if output.numel() == 1 else torch.autograd.backward(output, grad_output)


def _send_contiguous(original: Callable[..., Any], **options: Any) -> Any:
    """NCCL sends a transposed view in memory order, with only a warning. Stock's assertion used to stop that job."""
    dense = {name: options[name].contiguous() for name in _SENT if options.get(name) is not None}
    return original(**{**options, **dense})


def install(edits: Edits) -> None:
    from ...registry.shape import expect
    from ._targets import core, expect_leading

    schedules, p2p = core("pipeline_parallel.schedules"), core("pipeline_parallel.p2p_communication")
    expect_leading(schedules, "deallocate_output_tensor", ["out"], uses=["_base"])
    expect_leading(schedules, "custom_backward", ["output", "grad_output"], uses=["numel"])
    edits.wrap(schedules, "deallocate_output_tensor", _free_if_owned)
    edits.wrap(schedules, "custom_backward", _backward_from_any_output)
    for name in ("_batched_p2p_ops", "_p2p_ops"):
        expect(p2p, name, takes=_SENT)
        edits.wrap(p2p, name, _send_contiguous)


PATCH = Patch(
    id="megatron-view-output",
    fault="deallocate_pipeline_outputs crashes on a stage output that is a view, and garbles one that is its input",
    affected="",
    install=install,
    silent=True,
    changes_numbers="a stage that returns its own input now sends back the whole gradient",
    only_if="a stage returns a view, or its own input",
)
