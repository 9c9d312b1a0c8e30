"""The parts of DeepSpeed's wrappers for half precision that the patches use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from .parameter import Param

if TYPE_CHECKING:
    import torch

# Set on the class of a wrapper that a patch puts in the place of one which leaves the gradients in `.grad`.
FOLLOWS_EVERY_CLEAR = "_gradfix_follows_every_clear"


class Fp16Optimizer(Protocol):
    """`FP16_Optimizer` or `FP16_UnfusedOptimizer`: fp16 without ZeRO and, from 0.17.6, bf16 too."""

    optimizer: torch.optim.Optimizer
    fp16_groups: list[list[Param]]
    mpu: Any
    clip_grad: float
    cur_scale: float  # up to 0.18.5; read it with `Wrapper.loss_scale`
    dynamic_loss_scale: bool
    use_grad_scaling: bool  # of the fused one, from 0.17.6
    _global_grad_norm: float | None

    def zero_grad(self) -> None: ...


class FusedOptimizer(Fp16Optimizer, Protocol):
    fp32_groups_flat: list[torch.Tensor]
    overflow: bool
    timers: Any
    low_precision_dtype: torch.dtype  # from 0.17.6


class UnfusedOptimizer(Fp16Optimizer, Protocol):
    fp32_groups: list[list[torch.Tensor]]


class Bf16Optimizer(Protocol):
    """`BF16_Optimizer`, which sums bf16 gradients in fp32."""

    optimizer: torch.optim.Optimizer
    grad_acc_dtype: torch.dtype
    immediate_grad_update: bool
    clip_grad: float
    bf16_groups: list[list[Param]]
    fp32_groups_gradients: list[list[torch.Tensor]]
    real_dp_process_group: list[torch.distributed.ProcessGroup]
    fp32_groups_flat_partition: list[torch.Tensor]
    fp32_groups_gradients_flat: list[torch.Tensor]
    fp32_groups_gradient_flat_partition: list[torch.Tensor]
    fp32_groups_has_gradients: list[list[bool]]
    overflow: bool  # the engine skips its scheduler's step if an optimizer has this
    _global_grad_norm: float

    def backward_epilogue(self) -> None: ...
    def update_hp_grads(self, clear_lp_grads: bool) -> None: ...
    def clear_hp_grads(self) -> None: ...
    def clear_lp_grads(self) -> None: ...


def follows_every_clear(optimizer: object) -> bool:
    return getattr(optimizer, FOLLOWS_EVERY_CLEAR, False)
