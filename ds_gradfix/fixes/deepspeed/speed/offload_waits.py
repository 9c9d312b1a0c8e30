"""With offload, read the norms of ZeRO-1/2's gradients from the device together, and tell an overflow by them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ....registry import Field, Handler, Original, Patch, Seam
from ....views.parameter import Param
from ....views.zero import Zero, is_zenflow
from .._overrides import overriding
from ..norms.seams import ZERO_HAS_OVERFLOW, ZERO_HOST_NORM
from ..zero.seams import KEEP_GRADIENT, RESET_HOST
from . import seams
from .standing_in import expect_nothing_but, in_place_of

if TYPE_CHECKING:
    from torch import Tensor


def _probe() -> None:
    ZERO_HOST_NORM.expect(starts_with=["self", "params"], uses=["norm_for_param_grads"])
    expect_nothing_but(
        ZERO_HOST_NORM,
        "_model_parallel_all_reduce all_reduce device dist dp_process_group ds_pipe_replicated float FloatTensor "
        "get_accelerator get_param_id hasattr ignore_unused_parameters is_model_parallel_parameter item "
        "model_parallel_rank norm_for_param_grads PIPE_REPLICATED ReduceOp SUM tensor torch",
    )
    ZERO_HAS_OVERFLOW.expect(uses=["local_overflow"])
    RESET_HOST.expect(uses=["local_overflow", "norm_for_param_grads"])
    KEEP_GRADIENT.expect(uses=["set_norm_for_param_grad_in_gpu"])
    for seam in filter(Seam.exists, seams.TRACK_OVERFLOW):
        expect_nothing_but(
            seam, "_has_inf_or_nan data get_param_gradient_attribute local_overflow update_offload_overflow_tracker"
        )


def _offloads(optimizer: Zero) -> bool:
    return optimizer.cpu_offload and not is_zenflow(optimizer)


def _may_run_ahead(optimizer: Zero) -> bool:
    """With `overlap_comm` the wait for each gradient also keeps two streams apart, so it stays."""
    return _offloads(optimizer) and not optimizer.overlap_comm


def _track_by_norm(original: Original, optimizer: Zero, param: Param) -> None:
    """A norm in fp64 is finite exactly if all the elements are. It covers only this rank's part of the gradient."""
    import torch

    number, gradient = optimizer.param_id[id(param)], optimizer.get_param_gradient_attribute(param)
    norm = optimizer.norm_for_param_grads.get(number)
    is_covered = gradient is not None and optimizer.grad_position[number][3] == gradient.numel()
    if is_covered and norm is not None and norm.dtype == torch.float64 != gradient.dtype:
        _UNREAD.of(optimizer).append(norm)
    else:
        original(optimizer, param)


def _read_before_asking(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    import torch

    if norms := _UNREAD.of(optimizer):
        optimizer.local_overflow |= not torch.stack(norms).isfinite().all()
        norms.clear()
    return original(optimizer, *args, **kwargs)


def _forget(original: Original, optimizer: Zero) -> Any:
    _UNREAD.of(optimizer).clear()
    return original(optimizer)


def _norm_from_one_read(original: Original, optimizer: Zero, params: Sequence[Param]) -> Any:
    """DeepSpeed still does the sum. It calls `item` on each norm, which NumPy's numbers have too."""
    import numpy
    import torch

    norms = optimizer.norm_for_param_grads
    numbers = list(norms.keys() & {optimizer.param_id[id(param)] for param in params})
    if len({(norms[number].device, norms[number].shape) for number in numbers}) != 1:
        return original(optimizer, params)
    values = torch.stack([norms[number] for number in numbers]).tolist()
    with overriding(optimizer, norm_for_param_grads=dict(zip(numbers, numpy.array(values)))):
        return original(optimizer, params)


PATCH = Patch(
    id="speed-offload-waits",
    fault="ZeRO-1/2 with offload waits for the device twice for each gradient",
    mends=False,
    probe=_probe,
    handlers=(
        *(in_place_of(seam, _track_by_norm, _may_run_ahead) for seam in seams.TRACK_OVERFLOW),
        Handler(ZERO_HAS_OVERFLOW, _read_before_asking, concerns=_may_run_ahead),
        Handler(RESET_HOST, _forget, concerns=_may_run_ahead),
        Handler(ZERO_HOST_NORM, _norm_from_one_read, concerns=_offloads),
    ),
)
_UNREAD: Field[list[Tensor]] = Field(PATCH.id, lambda optimizer: [])
