"""The parts of DeepSpeed's optimizers that turn summed gradients into an update: loss scales, norms and experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from .engine import Engine
from .optimizers import Bf16Optimizer, Fp16Optimizer
from .parameter import Param
from .stage3 import Stage3
from .zero import AnyZero, Zero

if TYPE_CHECKING:
    import torch


class ZeroUpdate(AnyZero, Protocol):
    """What all three stages have."""

    dtype: torch.dtype
    communication_data_type: torch.dtype
    overflow: bool  # whether the last step was skipped
    clip_grad: float
    reduce_bucket_size: int
    _global_grad_norm: Any
    norm_for_param_grads: dict[int, torch.Tensor]
    postscale_gradients: bool
    gradient_predivide_factor: float
    sequence_parallel_size: int

    # From 0.17.2:
    ipg_buckets: dict[torch.dtype, Any]
    torch_autocast_gradscaler: Any

    def get_param_id(self, param: Param) -> int: ...


class Zero12Update(Zero, ZeroUpdate, Protocol):
    ep_process_group: dict[str, torch.distributed.ProcessGroup]
    expert_dp_process_group: dict[str, torch.distributed.ProcessGroup]
    has_moe_layers: bool

    def scaled_global_norm(self) -> torch.Tensor: ...
    def get_gradient_for_reduction(self, param: Param) -> torch.Tensor: ...
    def get_param_comm_dtype(self, param: Param) -> torch.dtype: ...


class Stage3Update(Stage3, ZeroUpdate, Protocol):
    def _get_norm_groups(self) -> list[torch.Tensor]: ...
    def get_local_fp32_grad_for_param(self, param: Param) -> torch.Tensor: ...


class AutocastEngine(Engine, Protocol):
    """From 0.17.2."""

    has_moe_layers: bool
    mp_world_size: int
    expert_parallel_group: dict[str, torch.distributed.ProcessGroup]
    torch_autocast_z0_gradscaler: Any  # from 0.18.0

    def torch_autocast_dtype(self) -> torch.dtype | None: ...


class FusedOptimizer(Fp16Optimizer, Protocol):
    fp32_groups_flat: list[torch.Tensor]
    overflow: bool
    timers: Any
    low_precision_dtype: torch.dtype  # from 0.17.6


class UnfusedOptimizer(Fp16Optimizer, Protocol):
    fp32_groups: list[list[torch.Tensor]]


class Bf16Update(Bf16Optimizer, Protocol):
    optimizer: torch.optim.Optimizer
    grad_acc_dtype: torch.dtype
    immediate_grad_update: bool
    fp32_groups_gradient_flat_partition: list[torch.Tensor]
