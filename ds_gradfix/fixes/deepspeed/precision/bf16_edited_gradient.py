"""Make `safe_get_full_grad` and `safe_set_full_grad` reach the sums that `BF16_Optimizer` steps on."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterable

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.optimizers import Bf16Optimizer
from ....views.parameter import Param
from ..norms.seams import ZERO_SET_GRADIENT
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.BF16_LINK.expect(uses=["fp32_groups_gradient_dict"])
    seams.GET_GRADIENT.expect(starts_with=["param"], uses=["grad", "get_full_hp_grad"])
    if seams.SET_GRADIENT.exists() and "_hp_grad" in seams.SET_GRADIENT.words():
        raise NotNeeded("safe_set_full_grad knows about BF16_Optimizer's sums")


def _link_of(param: Any) -> weakref.ref[Any]:
    """Tells which optimizer has the parameter: each one that takes it binds this method to it anew."""
    return weakref.ref(param.get_full_hp_grad)


def _note_sums(original: Original, optimizer: Bf16Optimizer) -> None:
    """Every rank has each parameter's whole sum, and takes the norm from that."""
    original(optimizer)
    for parameters, sums in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients):
        for parameter, total in zip(parameters, sums):
            _SUM.set(parameter, (_link_of(parameter), total.view(parameter.shape)))


def _sum_of(param: Any) -> torch.Tensor | None:
    """None inside a backward pass, whose gradient is still in `.grad`, and once another optimizer has the parameter."""
    import torch

    if (noted := _SUM.get(param)) is None or torch._C._current_graph_task_id() != -1:
        return None
    link, total = noted
    return total if link() is _link_of(param)() and not hasattr(param, "ds_id") else None


def _get(original: Original, param: Param) -> torch.Tensor | None:
    total = _sum_of(param)
    if total is None:
        return original(param)
    PATCH.acted()
    return total.float()


def _set(original: Original, param: Any, value: torch.Tensor) -> None:
    if _sum_of(param) is None:
        original(param, value)
    else:
        param.set_full_hp_grad(value)


def _set_sum(original: Original, param: Param, value: torch.Tensor) -> None:
    total = _sum_of(param)
    if total is None:
        original(param, value)
    else:
        total.copy_(value.detach().reshape_as(total))
        PATCH.changed_results()


def _update(original: Original, param_list: Iterable[Any], update_func: Callable[..., torch.Tensor]) -> None:
    others = []
    for param in param_list:
        if (total := _sum_of(param)) is None:
            others.append(param)
        else:
            param.set_full_hp_grad(update_func(total.float(), param))
    original(others, update_func)


PATCH = Patch(
    id="engine-bf16-edited-gradient",
    fault="BF16_Optimizer ignores safe_set_full_grad, and safe_get_full_grad gives one rank's last micro-batch",
    silent=True,
    changes_numbers="the step uses the gradients that the script has set",
    configs=(
        {"precision": ("bf16",), "zero_stage": (0,)},
        {"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (1,), "offload": (False,)},
    ),
    only_if="DeepSpeed picks BF16_Optimizer, and the script calls safe_set_full_grad or safe_get_full_grad",
    probe=_probe,
    handlers=(
        Handler(seams.BF16_LINK, _note_sums),
        Handler(seams.GET_GRADIENT, _get, needed=lambda: "_hp_grad" not in seams.GET_GRADIENT.words()),
        Handler(seams.SET_GRADIENT, _set),
        Handler(ZERO_SET_GRADIENT, _set_sum),
        Handler(seams.UPDATE_GRADIENTS, _update),
    ),
)
_SUM: Field[Any] = Field(PATCH.id, lambda parameter: None)
