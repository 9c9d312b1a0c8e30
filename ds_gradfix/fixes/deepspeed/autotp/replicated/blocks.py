"""Watch the sharded blocks, and hang a sum on each replicated weight or tensor that one of them uses."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch
import torch.distributed as dist
from deepspeed.module_inject import layers
from torch import nn

from .....registry import Field, Original
from .....views.engine import Engine
from ...engine.lifetime import HANDSHAKE
from . import PATCH
from .region import region_before

_ROWS = tuple(getattr(layers, name) for name in ("LinearAllreduce", "SubParamLinearAllreduce") if hasattr(layers, name))
_COLUMNS = tuple(getattr(layers, name) for name in ("LinearLayer", "SubParamLinearLayer") if hasattr(layers, name))
_CUT_THEIR_INPUT = ("LmHeadLinearAllreduce", "LinearAllreduceWithReplicatedInput")  # every rank has the input whole
_SAME = 0.01  # the relative difference up to which the ranks' gradients are copies of one another
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


class _Sum:
    """A hook that sums a gradient over the ranks, unless the first one shows that another hook has done so already."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._is_partial: bool | None = None

    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or self._is_partial is False:
            return None
        if self._is_partial is None:
            HANDSHAKE.confirm(self._group)
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        if self._is_partial is None:
            self._is_partial = self._differs_by_rank(gradient.float(), total.float())
            if self._is_partial:
                PATCH.changed_results()
        return None if self._is_partial is False else total

    def _differs_by_rank(self, own: torch.Tensor, total: torch.Tensor) -> bool | None:
        """None if a gradient of zeros, or one that has overflowed, cannot tell."""
        sizes = torch.stack([(own * dist.get_world_size(self._group) - total).norm(), total.norm()])
        dist.all_reduce(sizes, group=self._group)
        difference, size = sizes.tolist()
        return difference > _SAME * size if 0 < difference + size < float("inf") else None


class _Hooks:
    def __init__(self, module: nn.Module) -> None:
        self.handles: list[Any] = []
        self.summed: set[int] = set()
        for block, row in _blocks(module):
            replicated = [param for param in block.parameters() if not getattr(param, "tensor_model_parallel", False)]
            self.handles.append(row.register_forward_pre_hook(_Look(self, replicated)))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


class _Look:
    """A hook before a row-parallel layer.

    It reads the graph once, and again if other weights become trainable. A leak is in each pass's own graph, so a
    block that has one is read every time.
    """

    def __init__(self, hooks: _Hooks, replicated: list[nn.Parameter]) -> None:
        self._hooks, self._unread = hooks, replicated
        self._is_new = True
        self._sums_of_leaks: list[_Sum] = []

    def __call__(self, row: Any, inputs: tuple[Any, ...]) -> None:
        if _is_compiling() or not (self._unread or self._is_new or self._sums_of_leaks):
            return
        trainable = {id(param) for param in self._unread if param.requires_grad}
        if not inputs or inputs[0].grad_fn is None or not (trainable or self._is_new or self._sums_of_leaks):
            return
        self._unread, self._is_new = [param for param in self._unread if not param.requires_grad], False
        region = region_before(inputs[0])
        for param in region.inside:
            if id(param) in trainable - self._hooks.summed:
                self._hooks.summed.add(id(param))
                self._hooks.handles.append(param.register_hook(_Sum(row.mp_group)))
        self._sums_of_leaks += [_Sum(row.mp_group) for _ in region.leaks[len(self._sums_of_leaks) :]]
        for (node, place), total in zip(region.leaks, self._sums_of_leaks):
            node.register_hook(functools.partial(_sum_input, total, place))


def _sum_input(total: _Sum, place: int, of_inputs: tuple[Any, ...], of_outputs: Any) -> tuple[Any, ...] | None:
    summed = total(of_inputs[place])
    return None if summed is None else (*of_inputs[:place], summed, *of_inputs[place + 1 :])


def _blocks(root: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Each row-parallel layer with the smallest module that also holds a column-parallel one."""
    modules = dict(root.named_modules())
    for name, row in modules.items():
        is_split = isinstance(row, _ROWS) and row.mp_group is not None and dist.get_world_size(row.mp_group) > 1
        while name and is_split and type(row).__name__ not in _CUT_THEIR_INPUT:
            name = name.rpartition(".")[0]
            if any(isinstance(module, _COLUMNS) for module in modules[name].modules()):
                yield modules[name], row
                break


_HOOKS = Field(PATCH.id, _Hooks, _Hooks.remove)  # on the model, which may outlive an engine


def watch_blocks(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if engine.mpu is not None and engine.basic_optimizer is not None:
        _HOOKS.of(engine.module)
