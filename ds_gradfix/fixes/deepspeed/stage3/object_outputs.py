"""Gather a module's weights for its backward if it returns a dataclass, or another object that ZeRO-3 cannot open."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Callable

from ....registry import Edits, Field, Handler, Original, Patch, Target
from ....views.stage3 import Stage3
from . import seams
from .outputs import entries_in

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    Target("deepspeed.runtime.zero.utils:apply_to_tensors_only").expect(uses=["is_builtin_type"], lacks=["vars"])


class _Watch:
    """Looks at each module's first output, and keeps its hook only where ZeRO-3 cannot open that output."""

    def __init__(self, optimizer: Stage3) -> None:
        from deepspeed.utils import z3_leaf_module

        self._offload: Callable[[], Any] = weakref.ref(optimizer.parameter_offload)
        # zero-stage3-leaf-gradients sees to leaves. Their parts have no ZeRO-3 hooks at all.
        hooked = [each for each in optimizer.module.modules() if each._forward_hooks and not z3_leaf_module(each)]
        hooked = [each for each in hooked if not type(each).__module__.startswith("torch.nn.")]
        self._hooks = {id(module): module.register_forward_hook(self._after_forward) for module in hooked}

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _after_forward(self, module: Any, inputs: Any, output: Any) -> None:
        import torch

        if isinstance(output, (torch.Tensor, tuple, list, dict)) or "ds_grads_remaining" not in vars(module):
            if hook := self._hooks.pop(id(module), None):
                hook.remove()
        # From 0.19.3 the release after an input's gradient insists on an earlier gather, even of nothing.
        elif module._parameters or module._external_params or module.ds_grads_remaining:
            tensors, will_gather = entries_in(output, module)
            for tensor in () if will_gather else tensors:
                tensor.register_hook(functools.partial(self._gather, module))

    def _gather(self, module: torch.nn.Module, gradient: torch.Tensor) -> None:
        if (offload := self._offload()) is not None:
            PATCH.acted()
            offload.pre_sub_module_backward_function(module)


def _watch_outputs(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _WATCH.of(optimizer)


def _define_flag(edits: Edits) -> None:
    """0.14.4 reads `warned` before it warns of an output that it cannot open, but never defines it."""
    from deepspeed.runtime.zero import utils

    if not hasattr(utils, "warned"):
        edits.set(utils, "warned", False)


PATCH = Patch(
    id="zero-stage3-object-outputs",
    fault="ZeRO-3 crashes in the backward of a module that has weights and returns a dataclass or another object",
    configs=({"zero_stage": (3,)},),
    only_if="a module returns tensors in anything but a tuple, a list or a dict",
    protocol=1,
    probe=_probe,
    install=_define_flag,
    handlers=(Handler(seams.INIT, _watch_outputs),),
)
_WATCH = Field(PATCH.id, _Watch, close=_Watch.close)
