"""Let ZeRO-3 run a module with a parameter that has no elements."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection, Iterable

from ....registry import Field, Handler, Original, Patch, Target
from ....views.parameter import Param
from ....views.stage3 import Coordinator, Stage3, coordinator_of
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    split_off = Target(f"{seams.COORDINATOR}._fetch_sub_module_impl")
    fetch = split_off if split_off.exists() else Target(f"{seams.COORDINATOR}.fetch_sub_module")
    fetch.expect(uses=["fetch_numel"])


def _look_for_empty(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if any(not param.ds_numel for param in optimizer.module.parameters()):
        _HAS_EMPTY.set(coordinator_of(optimizer), True)


def _make_available(params: Iterable[Param]) -> None:
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    for param in params:
        if not param.ds_numel and param.ds_status == ZeroParamStatus.NOT_AVAILABLE:
            PATCH.acted()
            param.data, param.ds_status = param.new_empty(param.ds_shape), ZeroParamStatus.AVAILABLE


def _before_fetch(original: Original, coordinator: Coordinator, sub_module: torch.nn.Module) -> Any:
    """DeepSpeed's fetch skips the gather if there are no elements to fetch, yet asserts that all parameters arrive."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
    from deepspeed.utils import z3_leaf_module

    result = original(coordinator, sub_module)
    _make_available(iter_params(sub_module, recurse=z3_leaf_module(sub_module)))
    return result


def _before_gather(original: Original, coordinator: Coordinator, params: Collection[Param], *args: Any) -> Any:
    """A prefetch would fail to join an empty parameter from its shards, since no rank has one."""
    _make_available(params)
    return original(coordinator, params, *args)


def _find_gradient(original: Original, optimizer: Stage3, param: Param, *args: Any, **kwargs: Any) -> Any:
    """For `safe_get_full_grad` and its kin. Late releases leave an empty parameter out of the optimizer's tables."""
    if param.ds_numel or optimizer.swap_optimizer or optimizer.get_param_id(param) in optimizer.grad_position:
        return original(optimizer, param, *args, **kwargs)
    PATCH.acted()
    return param.new_empty(0).float(), 0


def _has_empty(optimizer: Stage3) -> bool:
    return _HAS_EMPTY.of(coordinator_of(optimizer))


_HAS_EMPTY = Field("zero-stage3-empty-module", lambda coordinator: False)
PATCH = Patch(
    id=_HAS_EMPTY.owner_id,
    fault="ZeRO-3 crashes on a parameter that has no elements",
    configs=({"zero_stage": (3,)},),
    only_if="a parameter has no elements",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.INIT, _look_for_empty),
        Handler(seams.ENTER_MODULE, _before_fetch, concerns=_HAS_EMPTY.of),
        Handler(seams.GATHER, _before_gather, concerns=_HAS_EMPTY.of),
        Handler(seams.FIND_GRADIENT, _find_gradient, concerns=_has_empty),
    ),
)
