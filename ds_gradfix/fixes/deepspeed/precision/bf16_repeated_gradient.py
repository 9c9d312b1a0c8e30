"""With `immediate_grad_update`, add each part of a gradient to the fp32 sums once."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.optimizers import Bf16Optimizer
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.BF16_ADD_AT_ONCE.expect(starts_with=["self", "lp_param"], uses=["clear_lp_grads"])
    if "grad" in seams.BF16_ADD_AT_ONCE.words() or not any(
        operand is False for operand in seams.BF16_ADD_AT_ONCE.operands()
    ):
        raise NotNeeded("a gradient is cleared as soon as it has been added")


class _Counted:
    """The parameters whose `.grad` is in the sums already. It stays in place, for scripts that read it."""

    def __init__(self, optimizer: Bf16Optimizer) -> None:
        self.now: set[int] = set()
        self._hooks: dict[int, Any] = {}

    def add(self, parameter: torch.Tensor) -> None:
        key = id(parameter)
        if key in self.now:
            PATCH.changed_results(on_every_rank=False)
        self.now.add(key)
        if key not in self._hooks:
            self._hooks[key] = parameter.register_hook(functools.partial(_make_room, self.now, weakref.ref(parameter)))

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()


def _make_room(counted: set[int], reference: weakref.ref[torch.Tensor], gradient: torch.Tensor) -> None:
    """Runs just before autograd adds to `.grad`."""
    parameter = reference()
    if parameter is not None and id(parameter) in counted:
        parameter.grad = None


def _add(original: Original, optimizer: Bf16Optimizer, lp_param: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    original(optimizer, lp_param, *args, **kwargs)
    _COUNTED.of(optimizer).add(lp_param)


def _clear(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> None:
    _COUNTED.of(optimizer).now.clear()
    original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="engine-bf16-repeated-gradient",
    fault="with bf16's immediate_grad_update, a gradient is counted again when another reentrant checkpoint adds to it",
    affected=">=0.15.2,<0.19.8",
    silent=True,
    changes_numbers="a parameter that several reentrant checkpoints use gets each of their gradients once",
    configs=({"precision": ("bf16",), "zero_stage": (0, 1), "offload": (False,)},),
    only_if="immediate_grad_update is on, the default in 0.16.5 to 0.17.0, and reentrant checkpoints share weights",
    probe=_probe,
    handlers=(
        Handler(seams.BF16_ADD_AT_ONCE, _add),
        Handler(seams.BF16_CLEAR, _clear, concerns=lambda optimizer: optimizer.immediate_grad_update),
    ),
)
_COUNTED = Field(PATCH.id, _Counted, _Counted.close)
