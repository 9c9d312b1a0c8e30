"""Leave a stage's output allocated if its memory is not its own to free."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, Original, Patch
from .. import seams

if TYPE_CHECKING:
    import torch

_SENT = ("tensor_send_next", "tensor_send_prev")


def _probe() -> None:
    seams.FREE_OUTPUT.expect(starts_with=["out", "deallocate_pipeline_outputs"], uses=["_base"])
    seams.BACKWARD_FROM_FREED.expect(starts_with=["output", "grad_output"], uses=["numel"])
    seams.BATCHED_P2P.expect(takes=_SENT)
    seams.SINGLE_P2P.expect(takes=_SENT)


def _free_if_owned(
    original: Original, out: Any, deallocate_pipeline_outputs: bool = False, *args: Any, **kwargs: Any
) -> Any:
    import torch

    if deallocate_pipeline_outputs and torch.is_tensor(out):
        if out._base is not None:
            return PATCH.acted()
        # A leaf is the stage's own input or a parameter. Shrinking it would shrink its gradient too.
        if out.is_leaf and out.requires_grad:
            return PATCH.changed_results(on_every_rank=False)
    return original(out, deallocate_pipeline_outputs, *args, **kwargs)


def _backward_from_any_output(original: Original, output: torch.Tensor, grad_output: torch.Tensor | None) -> Any:
    import torch

    return original(output, grad_output) if output.numel() == 1 else torch.autograd.backward(output, grad_output)


def _send_contiguous(original: Original, **options: Any) -> Any:
    """NCCL sends a transposed view in memory order, with only a warning. On stock, freeing the view asserts first."""
    for name in _SENT:
        if options.get(name) is not None and not options[name].is_contiguous():
            options[name] = options[name].contiguous()
            PATCH.acted()
    return original(**options)


PATCH = Patch(
    id="megatron-view-output",
    fault="deallocate_pipeline_outputs crashes on a stage output that is a view, and garbles one that is its input",
    silent=True,
    changes_numbers="a stage that returns its own input now sends back the whole gradient",
    configs=({"pipeline_stages": (2, 3)},),
    only_if="a stage returns a view, or its own input",
    probe=_probe,
    handlers=(
        Handler(seams.FREE_OUTPUT, _free_if_owned),
        Handler(seams.BACKWARD_FROM_FREED, _backward_from_any_output),
        Handler(seams.BATCHED_P2P, _send_contiguous),
        Handler(seams.SINGLE_P2P, _send_contiguous),
    ),
)
