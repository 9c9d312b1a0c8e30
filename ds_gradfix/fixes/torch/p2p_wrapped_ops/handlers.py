"""Recognise a wrapped `isend` or `irecv`, and call it with arguments that it understands."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any, Callable

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ....registry import Original
from ....registry.shape import layers
from . import PATCH

_PEER_KEYWORDS = {"isend": "group_dst", "irecv": "group_src"}


def _declared_name(op: Any) -> str | None:
    """Read from `__name__` and `__module__`, which `functools.wraps` and wrapt copy from torch's own function."""
    name = getattr(op, "__name__", None)
    return name if getattr(op, "__module__", None) == c10d.__name__ and name in _PEER_KEYWORDS else None


def name_of(op: Any) -> str | None:
    """The name of the operation, isend or irecv, that `op` is or wraps. None if it is neither."""
    installed = [(name, getattr(module, name)) for name in _PEER_KEYWORDS for module in (dist, c10d)]
    for name, held in installed:
        if op is held:
            return name
    if isinstance(op, functools.partial) and not op.args:
        return name_of(op.func)
    if declared := _declared_name(op):
        return declared
    # An opaque wrapper that was imported by name, and then wrapped again.
    beneath = set(map(_declared_name, layers(op)))
    return next((name for name, held in installed if name in beneath and any(op is f for f in layers(held))), None)


def accept_wrapped(original: Original, op: Any) -> None:
    if op is c10d.isend or op is c10d.irecv or name_of(op) is None:
        original(op)


def relay_wrapped(original: Original, p2p_op_list: Any) -> None:
    original(p2p_op_list)
    wrapped = [request for request in p2p_op_list if request.op is not c10d.isend and request.op is not c10d.irecv]
    if wrapped:
        _uncompiled(_relay)(wrapped)


def _relay(requests: list[Any]) -> None:
    PATCH.acted()
    for request, calls in collections.Counter(requests).items():
        request.op = _uncompiled(_Relay(request, calls).call)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a compiled function, Dynamo would trace the wrapper and return a tensor where the batch needs a `Work`."""
    disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
    return function if disable is None else disable(function)


class _Relay:
    """Stands in for a request's `op` until the batch has called it.

    From torch 2.6 the batch takes anything but `c10d.isend` itself for a receive, and names the peer accordingly.
    """

    def __init__(self, request: Any, calls: int) -> None:
        self.request, self.op, self.calls_left = request, request.op, calls

    def call(self, tensor: Any, *args: Any, **options: Any) -> Any:
        self.calls_left -= 1
        if not self.calls_left:
            self.request.op = self.op
        name = name_of(self.op)
        if "group_src" in options:
            group_peer = options.pop("group_src")
            if getattr(self.request, "peer", None) is not None:
                args = (self.request.peer,)  # by position, which a wrapper written for any release accepts
            else:
                options[_PEER_KEYWORDS[name or "irecv"]] = group_peer
        if name and getattr(self.op, "__globals__", None) is vars(c10d) and not hasattr(self.op, "__wrapped__"):
            return getattr(c10d, name)(tensor, *args, **options)  # torch's own function: let its wrapper see the call
        return self.op(tensor, *args, **options)


def describe(original: Original, request: Any) -> str:
    """torch prints the operation's `__name__`, which a `partial` or a callable object lacks."""
    return original(request) if hasattr(request.op, "__name__") else object.__repr__(request)
