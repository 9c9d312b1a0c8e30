"""The parts of DeepSpeed's engine that the patches use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Protocol

from .parameter import Model

if TYPE_CHECKING:
    import torch

COMPRESSING_OPTIMIZERS = ("OnebitAdam", "OnebitLamb", "ZeroOneAdam")


class EngineOptimizer(Protocol):
    """The script's optimizer, or one of DeepSpeed's around it. `wrappers` tells them apart."""

    param_groups: list[dict[str, Any]]

    def step(self) -> Any: ...
    def zero_grad(self) -> None: ...
    def refresh_fp32_params(self) -> None: ...  # every wrapper has it
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Any, *args: Any, **kwargs: Any) -> None: ...


class Engine(Protocol):
    module: Model
    optimizer: EngineOptimizer  # None in an engine that only infers
    basic_optimizer: torch.optim.Optimizer | None
    param_names: dict[torch.Tensor, str]
    mpu: Any
    device: torch.device
    global_rank: int
    dp_world_size: int  # None with Ulysses' mpu
    seq_dp_world_size: int  # the ranks whose gradients are reduced together
    seq_data_parallel_group: torch.distributed.ProcessGroup | None
    sequence_parallel_size: int
    has_moe_layers: bool
    expert_data_parallel_group: dict[str, torch.distributed.ProcessGroup]
    expert_parallel_group: dict[str, torch.distributed.ProcessGroup]
    mp_world_size: int
    pipeline_parallelism: bool
    micro_steps: int
    global_steps: int
    skipped_steps: int
    _config: Any
    _global_grad_norm: Any
    enable_backward_allreduce: bool
    _is_gradient_accumulation_boundary: bool | None  # as the script has set it
    communication_data_type: torch.dtype
    timers: Callable[[str], Any]
    checkpoint_engine: Any
    loaded_checkpoint_dp_world_size: int | None
    torch_autocast_z0_gradscaler: Any  # from 0.18.0

    # From 0.16.0:
    inside_no_sync_ctxt: bool
    scale_wrt_gas: bool | None  # overrides the argument of `backward`; up to 0.18.2

    # From 0.18.3:
    _scale_wrt_gas: bool
    _running_engine_backward: bool
    _support_torch_style_backward: bool
    _manual_backward_expected: bool

    def gradient_accumulation_steps(self) -> int: ...
    def is_gradient_accumulation_boundary(self) -> bool: ...
    def gradient_predivide_factor(self) -> float: ...
    def gradient_clipping(self) -> float: ...
    def loss_scale(self) -> float: ...
    def fp16_enabled(self) -> bool: ...
    def bfloat16_enabled(self) -> bool: ...
    def torch_autocast_enabled(self) -> bool: ...
    def torch_autocast_dtype(self) -> torch.dtype | None: ...
    def amp_enabled(self) -> bool: ...
    def eigenvalue_enabled(self) -> bool: ...
    def zero_optimization(self) -> bool: ...
    def zero_optimization_stage(self) -> int: ...
    def wall_clock_breakdown(self) -> bool: ...
    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any: ...
    def step(self) -> None: ...
    def allreduce_gradients(self) -> None: ...
    def load_universal_checkpoint(self) -> bool: ...
    def _get_optimizer_ckpt_name(self, folder: str, tag: str, expert_rank: int) -> str: ...
    def _load_zero_checkpoint(self, folder: str, tag: str, load_optimizer_states: bool = True) -> bool: ...
    def _scale_loss_by_gas(self, loss: torch.Tensor) -> torch.Tensor: ...
    def _backward_prologue(self) -> None: ...
    def _backward_post_hook(self) -> None: ...


class OutputHookManager(Protocol):
    """From 0.18.3: holds the hooks on the outputs of one forward pass."""

    hook_handles: list[Any]
    preprocess_done: bool
    preprocess_once_fn: Callable[[], None]
    preprocess_per_tensor_fn: Callable[[torch.Tensor], torch.Tensor] | None


def is_enabled(engine: Engine, method: str, default: bool) -> bool:
    """For a setting that only some releases have. Asking the engine itself for a name that it lacks is slow."""
    ask = getattr(type(engine), method, None)
    return default if ask is None else bool(ask(engine))


def restores_optimizer(options: dict[str, Any]) -> bool:
    """For the arguments of a load, by name."""
    return bool(options.get("load_optimizer_states", True)) and not options.get("load_module_only")


def engine_of(manager: OutputHookManager) -> Engine | None:
    """The engine whose outputs this manager hooks, or None if someone else is using the class."""
    owner = getattr(manager.preprocess_per_tensor_fn, "__self__", None)
    return owner if hasattr(type(owner), "_backward_prologue_per_tensor") else None


def gradient_versions(engine: Engine) -> list[int]:
    """They change with any edit in place."""
    return [param.grad._version for param in engine.module.parameters() if param.grad is not None]
