"""How ZeRO stage 3 sends gradients and receives parameters, for code that does so in its place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, MutableMapping, Protocol, Sequence

from .parameter import Param
from .stage3 import Stage3, bucket_to_reduce

if TYPE_CHECKING:
    import torch

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"


class Fetcher(Protocol):
    """`PartitionedParameterCoordinator`, which keeps a handle for each parameter that is on its way."""

    _PartitionedParameterCoordinator__inflight_param_registry: MutableMapping[torch.Tensor, Any]
    _PartitionedParameterCoordinator__n_available_params: int

    def is_complete_trace(self) -> bool: ...
    def _invalidate_trace(self) -> None: ...


class Reducer(Stage3, Protocol):
    reduce_bucket_size: int
    communication_data_type: torch.dtype


def bucket_keys(optimizer: Reducer) -> list[tuple[Any, ...]]:
    """The arguments that name each bucket: its dtype, or none before 0.17.2."""
    by_dtype = getattr(optimizer, "ipg_buckets", None)
    return [()] if by_dtype is None else [(dtype,) for dtype in sorted(by_dtype, key=str)]


def send_bucket(optimizer: Reducer, key: Sequence[Any]) -> None:
    getattr(optimizer, f"{_PRIVATE}reduce_and_partition_ipg_grads")(*key)


def empty_bucket(optimizer: Reducer, key: Sequence[Any]) -> None:
    """Leave it as a reduction would."""
    params = bucket_to_reduce(optimizer, key)
    for param in params:
        param.grad = None
    params.clear()
    if (by_dtype := getattr(optimizer, "ipg_buckets", None)) is not None:
        by_dtype[key[0]].elements, by_dtype[key[0]].process_group = 0, None


def average_and_scatter(optimizer: Reducer, params: Sequence[Param], dtype: torch.dtype) -> list[torch.Tensor]:
    """This rank's part of the mean of each parameter's gradient."""
    key = (dtype,) if hasattr(optimizer, "ipg_buckets") else ()
    return getattr(optimizer, f"{_PRIVATE}avg_scatter_grads")(params, *key)


def set_boundary(optimizer: Reducer) -> None:
    """Tell it that the next gradients are the step's last."""
    if (setter := getattr(optimizer, "set_gradient_accumulation_boundary", None)) is not None:
        setter(True)
    else:
        optimizer.is_gradient_accumulation_boundary = True
