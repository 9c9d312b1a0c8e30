"""Let `BF16_Optimizer` get past a norm that is zero or not finite."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import Bf16Optimizer
from ..precision import seams

if TYPE_CHECKING:
    import torch

_NEARLY_ZERO = 1e-18  # its square, which the norm of experts takes, is still a float


def _probe() -> None:
    if "is_invalid_grad_norm" in seams.BF16_STEP.words():
        raise NotNeeded("BF16_Optimizer.step skips a norm that is not finite")
    seams.BF16_STEP.expect(uses=["_global_grad_norm", seams.BF16_NORM.name])


def _skip_if_not_finite(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed puts -1 for a norm that is not finite, and then asserts that the norm is positive."""
    optimizer.overflow, optimizer._global_grad_norm = False, math.inf  # stays so if another assertion fails first
    try:
        return original(optimizer, *args, **kwargs)
    except AssertionError:
        if optimizer._global_grad_norm > 0:
            raise
    PATCH.changed_results()
    optimizer.overflow, optimizer._global_grad_norm = True, math.inf
    optimizer.clear_hp_grads()
    optimizer.clear_lp_grads()
    return None


def _never_zero(original: Original, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A wholly masked batch has a norm of zero, which would fail the assertion. Its step must be taken."""
    norm = original(*args, **kwargs)
    return norm.masked_fill(norm == 0, _NEARLY_ZERO)


PATCH = Patch(
    id="engine-bf16-norm-assertion",
    fault="BF16_Optimizer ends the job with a bare AssertionError if a step's gradients are zero or not finite",
    affected="<0.19.8",
    changes_numbers="a step whose gradients are not finite is skipped, and its norm is reported as inf",
    configs=(
        {"precision": ("bf16",), "zero_stage": (0,)},
        {"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (1,), "offload": (False,)},
    ),
    only_if="DeepSpeed picks BF16_Optimizer, and a batch is wholly masked or gives a gradient that is not finite",
    probe=_probe,
    handlers=(Handler(seams.BF16_STEP, _skip_if_not_finite), Handler(seams.BF16_NORM, _never_zero)),
)
