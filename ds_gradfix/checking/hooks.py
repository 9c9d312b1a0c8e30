"""Hooks that a model can be compiled, graphed, copied and pickled with."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..registry import Edits
from .graphs import GRAPHS, outside_graphs

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
_GRAPH_MAKER = "make_graphed_callables"  # in torch and in Transformer Engine


def wrap_unaliased(edits: Edits, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """`edits.wrap`, without the search for aliases, which can take longer than a step."""
    wrapper = edits.intercept(owner, name, aliased=False)
    wrapper.call = functools.partial(outside_graphs(handler), wrapper.original)


class ObserverEdits(Edits):
    """Its handlers stand aside while a CUDA graph is made. Until it is undone, `GRAPHS` follows what graphs do."""

    def __init__(self) -> None:
        super().__init__()
        if torch.cuda.is_available():
            super().wrap(torch.cuda.CUDAGraph, "replay", GRAPHS.replay)
            for module in list(sys.modules.values()):
                if type(module) is ModuleType and callable(vars(module).get(_GRAPH_MAKER)):
                    wrap_unaliased(self, module, _GRAPH_MAKER, _make_graphed_callables)

    def wrap(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        super().wrap(owner, name, outside_graphs(handler))


def _make_graphed_callables(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The original refuses a module that has hooks, so ours are taken off for the call."""
    given = args[0] if args else kwargs.get("callables", kwargs.get("modules"))
    modules = [each for each in (given if isinstance(given, (tuple, list)) else [given]) if isinstance(each, nn.Module)]
    lifted = [
        (table, key, table.pop(key))
        for module in modules
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key in [key for key, hook in table.items() if isinstance(hook, Observer)]
    ]
    try:
        with GRAPHS.making_callables():
            return original(*args, **kwargs)
    finally:
        for table, key, hook in lifted:
            table[key] = hook


class Observer:
    """A hook that does nothing in compiled code, where it would break the graph, in a CUDA graph or in a copy."""

    def __init__(self, observe: Callable[..., None] | None = None) -> None:
        self._observe = observe

    def __call__(self, *args: Any) -> None:
        if not _is_compiling() and self._observe is not None and not GRAPHS.are_being_made():
            self._observe(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Observer, ()


class Hooks:
    """Observers only: whatever they return is dropped."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle | Hooks] = []

    def child(self) -> Hooks:
        """Hooks that can be removed on their own, and are removed with these."""
        child = Hooks()
        self._handles.append(child)
        return child

    def before_forward(self, module: nn.Module, observe: Callable[..., None]) -> None:
        if not isinstance(module, torch.jit.ScriptModule):
            self._handles.append(module.register_forward_pre_hook(Observer(observe)))

    def after_forward(self, module: nn.Module, observe: Callable[..., None]) -> None:
        if not isinstance(module, torch.jit.ScriptModule):
            self._handles.append(module.register_forward_hook(Observer(observe), with_kwargs=True))

    def on_gradient(self, tensor: torch.Tensor, observe: Callable[[torch.Tensor], None]) -> None:
        @unserializable_hook
        def hook(grad: torch.Tensor | None) -> None:
            if GRAPHS.are_being_made():
                GRAPHS.note_training()
            elif grad is not None:
                observe(grad)

        self._handles.append(tensor.register_hook(hook))

    def before_node(self, node: Any, observe: Callable[..., None]) -> None:
        """`observe` gets the gradients of the node's outputs, after all hooks on those tensors."""
        self._handles.append(node.register_prehook(Observer(observe)))

    def after_node(self, node: Any, observe: Callable[..., None]) -> None:
        """`observe` gets the gradients of the node's inputs, and those of its outputs."""
        self._handles.append(node.register_hook(Observer(observe)))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
