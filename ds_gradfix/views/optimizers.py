"""The parts of DeepSpeed's wrappers for half precision that the patches use."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch


class Fp16Wrapper(Protocol):
    """`FP16_Optimizer` or `FP16_UnfusedOptimizer`: fp16 without ZeRO and, from 0.17.6, bf16 too."""

    optimizer: torch.optim.Optimizer
    fp16_groups: list[list[torch.Tensor]]
    mpu: Any
    clip_grad: float
    cur_scale: float  # up to 0.18.5; read it with `loss_scale_of`
    dynamic_loss_scale: bool
    use_grad_scaling: bool  # of the fused one, from 0.17.6
    _global_grad_norm: float | None

    def zero_grad(self) -> None: ...


class Bf16Optimizer(Protocol):
    """`BF16_Optimizer`, which sums bf16 gradients in fp32."""

    clip_grad: float
    bf16_groups: list[list[torch.Tensor]]
    fp32_groups_gradients: list[list[torch.Tensor]]
    fp32_groups_gradients_flat: list[torch.Tensor]
    fp32_groups_has_gradients: list[list[bool]]
    overflow: bool  # the engine skips its scheduler's step if an optimizer has this
    _global_grad_norm: float

    def backward_epilogue(self) -> None: ...
    def clear_hp_grads(self) -> None: ...
    def clear_lp_grads(self) -> None: ...


@functools.lru_cache(maxsize=None)
def _classes() -> tuple[Any, Any]:
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

    return (FP16_Optimizer, FP16_UnfusedOptimizer), BF16_Optimizer


def as_fp16_wrapper(optimizer: Any) -> Fp16Wrapper | None:
    return optimizer if isinstance(optimizer, _classes()[0]) else None


def as_bf16_optimizer(optimizer: Any) -> Bf16Optimizer | None:
    return optimizer if isinstance(optimizer, _classes()[1]) else None


def loss_scale_of(optimizer: Any) -> float:
    """What the next step of an fp16 wrapper or a ZeRO optimizer will divide the gradients by."""
    holder = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)
    return float(holder.cur_scale)
