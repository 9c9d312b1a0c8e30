"""Under ZeRO with bf16 or fp32, skip a step whose gradients are not finite, and report its norm as infinite.

The norm is taken before the optimizer decides about an overflow, and not after it. The rest is DeepSpeed's own way of
skipping a step of fp16. An optimizer that runs code of the script's may mend such gradients itself, and gets them.
"""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....registry.shape import outsider
from ....views.stage3 import Stage3
from ....views.wrappers import wrapper_of
from ....views.zero import AnyZero, Zero
from ..stage3 import seams as stage3
from ..zero import seams as zero
from . import seams

if TYPE_CHECKING:
    import torch


_as_on_stock: list[AnyZero] = []  # the optimizer whose running step is left to DeepSpeed, if any


def _probe() -> None:
    if all("is_invalid_grad_norm" in step.words() for step in (zero.STEP, stage3.STEP)):
        raise NotNeeded("ZeRO's step tests the norm")
    zero.STEP.expect(uses=["overflow", seams.ZERO_NORM.name])
    stage3.STEP.expect(uses=[seams.STAGE3_CHECK_OVERFLOW.name, seams.STAGE3_NORMS.name])


def _is_unguarded(optimizer: AnyZero) -> bool:
    import torch

    return optimizer.dtype is not torch.float16 and not wrapper_of(optimizer).own_schedule()


def _has_grad_scaler(optimizer: AnyZero) -> bool:
    """A `GradScaler` must see the overflowed step, or it never lowers its scale."""
    return getattr(optimizer, "torch_autocast_gradscaler", None) is not None


def _may_mend_gradients(optimizer: AnyZero) -> bool:
    from torch.optim import optimizer as module

    inner = optimizer.optimizer
    tables = (getattr(module, "_global_optimizer_pre_hooks", {}), getattr(inner, "_optimizer_step_pre_hooks", {}))
    steps = (inner.step, type(inner).step, *(hook for table in tables for hook in table.values()))
    return any(outsider(step, "deepspeed") for step in steps)


def _judge(optimizer: AnyZero, norm: torch.Tensor | float) -> bool:
    """Set `overflow` by the norm. Returns False if the step is instead left to DeepSpeed, with DeepSpeed's norm."""
    is_finite = math.isfinite(norm)
    if not is_finite and not getattr(optimizer, "check_grad_overflow", False) and _may_mend_gradients(optimizer):
        return False
    optimizer.overflow = not is_finite
    if optimizer.overflow:
        _note_skip(optimizer)
        PATCH.changed_results()
    return True


def _note_skip(optimizer: AnyZero) -> None:
    optimizer._global_grad_norm = math.inf
    _SKIPPED.of(optimizer)


def _forget_skip(reference: weakref.ref[AnyZero]) -> None:
    """With bf16 or fp32, stock never lowers `overflow`, and would skip every later step."""
    if (optimizer := reference()) is not None:
        optimizer.overflow = False


def _step(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    _SKIPPED.drop(optimizer)
    if getattr(optimizer, "check_grad_overflow", False):
        result = original(optimizer, *args, **kwargs)
        if optimizer.overflow:
            _note_skip(optimizer)
        return result
    takes_norm = getattr(optimizer, "compute_grad_norm", True) and not _has_grad_scaler(optimizer)
    if takes_norm and not _judge(optimizer, _EARLY_NORM.set(optimizer, optimizer.scaled_global_norm())):
        _EARLY_NORM.drop(optimizer)
        _as_on_stock.append(optimizer)
    sums = optimizer.averaged_gradients
    try:
        return original(optimizer, *args, **kwargs)
    finally:
        _as_on_stock.clear()
        _EARLY_NORM.drop(optimizer)
        if optimizer.averaged_gradients is not sums:  # before 0.17.1; `safe_get_full_grad` reads the old table
            sums.clear()
            optimizer.averaged_gradients = sums


def _norm_once(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    early = _EARLY_NORM.get(optimizer)
    return original(optimizer, *args, **kwargs) if early is None else early


def _unmarked(norm: Any) -> Any:
    """DeepSpeed puts -1 for a group's norm that is not finite, and then squares it."""
    if isinstance(norm, (int, float)):
        return math.inf if norm < 0 else norm
    return norm.masked_fill(norm < 0, math.inf)


def _host_norm(original: Original, *args: Any, **kwargs: Any) -> Any:
    norm = original(*args, **kwargs)
    return norm if _as_on_stock else _unmarked(norm)


def _leave_unmarked(original: Original, *args: Any, **kwargs: Any) -> None:
    """Skip DeepSpeed's marking with -1. That also saves a wait for the device, which offsets the one in `_judge`."""
    if _as_on_stock:
        original(*args, **kwargs)


def _check_stage3(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> Any:
    _SKIPPED.drop(optimizer)
    _EARLY_NORM.drop(optimizer)
    if not _has_grad_scaler(optimizer):
        norms = optimizer._get_norm_groups()
        _judge(optimizer, sum(map(_unmarked, norms)))
        if not optimizer.overflow:
            _EARLY_NORM.set(optimizer, norms)
    return original(optimizer, *args, **kwargs)


def _stage3_norms_once(original: Original, optimizer: Stage3) -> Any:
    early = _EARLY_NORM.get(optimizer)
    _EARLY_NORM.drop(optimizer)
    return early or original(optimizer)


def _save_no_skip(original: Original, optimizer: AnyZero, *args: Any, **kwargs: Any) -> Any:
    """The checkpoint may be loaded without the patch, where nothing would lower a saved `overflow`."""
    state = original(optimizer, *args, **kwargs)
    if "overflow" in state:
        state["overflow"] = False
    return state


PATCH = Patch(
    id="zero-nonfinite-norm",
    fault="ZeRO with bf16 or fp32 applies a gradient that is not finite, and reports a norm of 1 for each group",
    affected="<0.19.8",
    silent=True,
    changes_numbers="a step whose gradients are not finite is skipped, and its norm is reported as inf",
    configs=({"precision": ("bf16", "fp32"), "zero_stage": (1, 2, 3)},),
    only_if="a batch gives a gradient that is not finite",
    protocol=1,  # a rank that skips does not gather the weights
    probe=_probe,
    handlers=(
        Handler(zero.STEP, _step, concerns=_is_unguarded),
        Handler(seams.ZERO_NORM, _norm_once),
        Handler(seams.ZERO_HOST_NORM, _host_norm),
        Handler(seams.ZERO_MARK_NORM, _leave_unmarked),
        Handler(seams.ZERO_STATE, _save_no_skip, concerns=_is_unguarded),
        Handler(seams.STAGE3_CHECK_OVERFLOW, _check_stage3, concerns=_is_unguarded),
        Handler(seams.STAGE3_NORMS, _stage3_norms_once),
        Handler(seams.STAGE3_STATE, _save_no_skip, concerns=_is_unguarded),
    ),
)
_EARLY_NORM: Field[Any] = Field(PATCH.id, lambda optimizer: None)  # until the step asks for it
_SKIPPED: Field[Any] = Field(PATCH.id, weakref.ref, _forget_skip)  # dropping it lowers the flag
