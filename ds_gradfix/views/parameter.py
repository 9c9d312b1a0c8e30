"""A parameter, with the attributes that DeepSpeed puts on it. Which of them it has depends on the config."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterator, cast

if TYPE_CHECKING:
    import torch

    class Param(torch.nn.Parameter):
        # ZeRO-3:
        ds_id: int
        ds_numel: int
        ds_shape: torch.Size
        ds_status: Any
        ds_tensor: Any  # this rank's part, which has attributes of its own
        ds_persist: bool
        ds_active_sub_modules: set[int]
        ds_process_group: torch.distributed.ProcessGroup

        grad_accum: torch.Tensor | None  # ZeRO-1's local sum, if that has another dtype
        _hp_grad: torch.Tensor | None  # BF16_Optimizer's
        ds_grad_is_ready: bool  # of a tiled layer
        ds_pipe_replicated: bool
        group_name: str  # of an expert

    class Model(torch.nn.Module):
        def parameters(self, recurse: bool = True) -> Iterator[Param]: ...
        def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Param]]: ...

else:
    Param = Model = Any


def gradient_of(tensor: torch.Tensor) -> torch.Tensor:
    """For one that is known to have one."""
    return cast("torch.Tensor", tensor.grad)
