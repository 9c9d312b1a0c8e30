"""Which parameters have had a gradient in this step, with no Python call for each."""

from __future__ import annotations

import functools
import itertools
from operator import attrgetter
from typing import AbstractSet, Any, Sequence

import torch
import torch.distributed as dist

from .....views.parameter import Param
from ...zero._collectives import least_over_ranks


def _mark_when_reached(param: Param, reached: dict[int, Any]) -> Any:
    mark = functools.partial(reached.__setitem__, id(param))
    if hasattr(param, "register_post_accumulate_grad_hook"):  # from torch 2.1
        return param.register_post_accumulate_grad_hook(mark)
    return param.register_hook(lambda gradient: None if gradient is None else mark(None))


class Marks:
    """It leaves out parameters that have always been frozen, and those that another pipeline stage may reach."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._unhooked = [param for param in params if not getattr(param, "ds_pipe_replicated", False)]
        self._hooks: dict[int, Any] = {}  # this and the next by the parameter's id
        self._reached: dict[int, Param] = {}
        self.follow_thawed()
        self.clear()

    def follow_thawed(self) -> None:
        """Nothing has seen their gradients so far, so they count as reached."""
        if thawed := list(filter(attrgetter("requires_grad"), self._unhooked)):
            self._unhooked = [param for param in self._unhooked if not param.requires_grad]
        for param in thawed:
            self._hooks[id(param)], self._reached[id(param)] = _mark_when_reached(param, self._reached), param

    def clear(self) -> None:
        self._reached.clear()

    def forget(self, params: AbstractSet[Param]) -> None:
        for param in params:
            self._reached.pop(id(param), None)

    def are_complete(self) -> bool:
        return len(self._reached) == len(self._hooks)

    def are_all(self, ids: AbstractSet[int]) -> bool:
        return len(ids) == len(self._hooks)

    def unreached_on_all_ranks(self, group: Any, device: torch.device) -> frozenset[int]:
        """The ids. All ranks must call it, and only one that has missed a parameter waits for the answer."""
        missed = self._hooks.keys() - self._reached.keys()
        if dist.get_world_size(group) == 1:
            return frozenset(missed)
        # Ranks nearly always miss the same ones, or one of them misses none. Three numbers then settle it.
        if not missed:
            dist.all_reduce(torch.zeros(3, dtype=torch.int64, device=device), dist.ReduceOp.MIN, group)
            return frozenset()
        flags = list(map(missed.__contains__, map(id, self._params)))
        digest = hash(tuple(flags)) >> 2  # alike in every process
        all_miss_some, least, negated_most = least_over_ranks([True, digest, -digest], group)
        if not all_miss_some:
            return frozenset()
        if least != -negated_most:
            flags = list(map(bool, least_over_ranks(flags, group)))
        return frozenset(map(id, itertools.compress(self._params, flags)))

    def remove(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
