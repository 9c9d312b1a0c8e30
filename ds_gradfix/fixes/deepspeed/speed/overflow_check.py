"""Look for infinities and NaN in all gradients at once, and read each answer from the device once."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any, Iterable

from ....registry import Original, Patch, Unrecognised
from ....registry.releases import may_hold
from ....views.parameter import Param
from ....views.zero import Zero
from . import seams
from .standing_in import expect_nothing_but, in_place_of

if TYPE_CHECKING:
    from torch import Tensor

# Before 0.19.6 DeepSpeed tests each gradient's sum in fp32, which cannot overflow with no element above this.
_SAFE_TO_SUM = 2.0**64
_valid_norm: list[tuple[weakref.ref[Tensor], int]] = []  # the last one, with its version


def _probe() -> None:
    import torch

    if not may_hold(">=2.3", torch.__version__):
        raise Unrecognised("it needs torch 2.3")
    seams.TEST_GRADIENTS.expect(starts_with=["self", "params"])
    expect_nothing_but(seams.TEST_GRADIENTS, "_has_inf_or_nan data enumerate grad")
    expect_nothing_but(
        seams.TEST_PARTITION,
        "_has_inf_or_nan averaged_gradients bit16_groups bool current_device_name enumerate float get_accelerator "
        "len range torch zeros",
    )
    if seams.TEST_NORM.exists():
        expect_nothing_but(seams.TEST_NORM, "any bool float is_tensor isfinite torch")


def _largest_in(gradients: Iterable[Tensor | None]) -> Tensor | None:
    """The largest magnitude, which is NaN if any is. None unless they are plain dense tensors on one device."""
    import torch

    tensors = [each for each in gradients if each is not None and 0 not in each.shape]
    kinds = {(each.__class__, each.layout, each.device) for each in tensors}
    if not tensors or kinds != {(torch.Tensor, torch.strided, tensors[0].device)}:
        return None
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors, math.inf)).max()


def _test_gradients(original: Original, checker: Any, params: Iterable[Param]) -> bool:
    params = list(params)
    largest = _largest_in([param.grad for param in params])
    return False if largest is not None and float(largest) < _SAFE_TO_SUM else original(checker, params)


def _test_partition(original: Original, optimizer: Zero) -> Tensor:
    groups = range(len(optimizer.bit16_groups))
    largest = _largest_in([each for group in groups for each in optimizer.averaged_gradients[group] or ()])
    return original(optimizer) if largest is None else largest.lt(math.inf).logical_not().view(1)


def _test_norm(original: Original, norm: Any) -> bool:
    """ZeRO-1/2 asks about one norm before its step, and again for each parameter group."""
    import torch

    if type(norm) is not torch.Tensor or norm.numel() != 1 or norm.is_inference():
        return original(norm)
    if any(known() is norm and version == norm._version for known, version in _valid_norm):
        return False
    is_valid = 0 <= norm.item() < math.inf
    _valid_norm[:] = [(weakref.ref(norm), norm._version)] if is_valid else []
    return not is_valid


PATCH = Patch(
    id="speed-overflow-check",
    fault="the check for overflow takes several operators for each gradient, and without ZeRO a wait for each",
    mends=False,
    probe=_probe,
    handlers=(
        in_place_of(seams.TEST_GRADIENTS, _test_gradients),
        in_place_of(seams.TEST_PARTITION, _test_partition),
        in_place_of(seams.TEST_NORM, _test_norm),
    ),
)
