"""Let ZeRO remove `torch_autocast`'s loss scale before it clips, and skip an overflowed step on all ranks.

The scale stays in the `GradScaler`. ZeRO's own scaler goes into checkpoints, where stock would apply both.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from ....registry import Handler, Original, Patch, Target
from ....views.engine import Engine
from ....views.wrappers import wrapper_of
from ....views.zero import AnyZero
from .._overrides import overriding
from ..stage3 import seams as stage3
from ..zero import seams as zero
from . import seams
from .scalers import casts_to_fp16, scale_of, update_scale

if TYPE_CHECKING:
    import torch

_SCALER = "torch_autocast_gradscaler"


def _probe() -> None:
    Target(f"{zero.OPTIMIZER}._optimizer_step").expect(uses=[_SCALER, "step", "update"])
    for kind in (zero.OPTIMIZER, stage3.OPTIMIZER):
        for method in ("step", "unscale_and_clip_grads"):
            Target(f"{kind}.{method}").expect(lacks=[_SCALER])


def _is_before_stage3_scaled() -> bool:
    """The releases whose ZeRO-3 ignores the scaler are also the ones that make a scaler for bf16."""
    return _SCALER not in Target(f"{stage3.OPTIMIZER}._optimizer_step").words()


def _is_scaled(optimizer: AnyZero) -> bool:
    return bool(getattr(optimizer, _SCALER, None)) and not wrapper_of(optimizer).own_schedule()


def _step(original: Original, optimizer: AnyZero, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.runtime.fp16.loss_scaler import LossScaler

    scaler = optimizer.torch_autocast_gradscaler
    scale = scale_of(scaler)
    # ZeRO-1/2 tests for an overflow if told to. For ZeRO-3, zero-nonfinite-norm does.
    with overriding(optimizer, torch_autocast_gradscaler=None, loss_scaler=LossScaler(scale), check_grad_overflow=True):
        result = original(optimizer, *args, **kwargs)
    update_scale(scaler, optimizer.overflow)
    if optimizer.overflow:
        PATCH.changed_results("an overflow skips the whole step on every rank, and halves the loss scale once")
    elif optimizer.clip_grad > 0 and optimizer._global_grad_norm * scale > optimizer.clip_grad:
        PATCH.changed_results(f"gradients were clipped while they were {scale:,.0f} times too large")
    return result


def _scaler_for_fp16_only(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    optimizer = original(engine, *args, **kwargs)
    if getattr(optimizer, _SCALER, None) and not casts_to_fp16(engine):
        optimizer.torch_autocast_gradscaler = None
        if engine.zero_optimization_stage() < 3 and engine.gradient_clipping() > 0:
            PATCH.changed_results("bf16 gradients were clipped while they were 65,536 times too large")
    return optimizer


def _scale_stage3_loss(original: Original, engine: Engine, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    PATCH.changed_results("ZeRO-3 applies the loss scale, without which small fp16 gradients were lost")
    return original(engine, cast(AnyZero, engine.optimizer).torch_autocast_gradscaler.scale(loss), *args, **kwargs)


PATCH = Patch(
    id="zero-autocast-scaler",
    fault="torch_autocast under ZeRO clips gradients that still hold the loss scale, and mishandles an overflow",
    affected=">=0.17.2",
    silent=True,
    requires=("zero-nonfinite-norm", "zero-stage1-overflow"),
    configs=({"autocast": ("fp16",), "zero_stage": (1, 2, 3)},),
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(zero.STEP, _step, concerns=_is_scaled),
        Handler(stage3.STEP, _step, concerns=_is_scaled),
        Handler(seams.BUILD_ZERO, _scaler_for_fp16_only, needed=_is_before_stage3_scaled),
        Handler(
            seams.RUN_BACKWARD,
            _scale_stage3_loss,
            needed=_is_before_stage3_scaled,
            concerns=lambda engine: engine.zero_optimization_stage() == 3 and _is_scaled(engine.optimizer),
        ),
    ),
)
