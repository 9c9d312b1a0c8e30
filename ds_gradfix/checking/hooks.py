"""Hooks that a model can be compiled, copied and pickled with."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..registry import Edits

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling


def wrap_in_module(edits: Edits, module: Any, name: str, handler: Callable[..., Any]) -> None:
    """`edits.wrap`, without the search of all modules for aliases, which takes longer than many a step."""
    wrapper = edits.intercept(module, name, aliased=False)
    wrapper.call = functools.partial(handler, wrapper.original)


class Observer:
    """A hook that does nothing in compiled code, where it would break the graph, or in a copy of the model."""

    def __init__(self, observe: Callable[..., None] | None = None) -> None:
        self._observe = observe

    def __call__(self, *args: Any) -> None:
        if not _is_compiling() and self._observe is not None:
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
            if grad is not None:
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
