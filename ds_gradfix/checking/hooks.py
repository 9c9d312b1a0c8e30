"""Hooks that a model can be compiled, graphed, copied and pickled with, and that keep no engine alive.

A check belongs to its engine. The model and the framework's classes may outlive that, so they hold observers weakly.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from types import ModuleType
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..registry import Edits, Original
from ..views.clear_watch import plain_grad
from .graphs import GRAPHS, outside_graphs

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
_GRAPH_MAKER = "make_graphed_callables"  # in torch and in Transformer Engine
_hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def weakly(edits: Edits, handler: Callable[..., Any]) -> Callable[..., Any]:
    """For `handler(original, ...)`, which then lives only as long as `edits`."""
    reference = weakref.ref(handler)
    edits.on_undo(functools.partial(_keep, handler))

    def handle(original: Original, *args: Any, **kwargs: Any) -> Any:
        alive = reference()
        return original(*args, **kwargs) if alive is None else alive(original, *args, **kwargs)

    return handle


def _keep(_: object) -> None:
    pass


def wrap_unaliased(edits: Edits, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """`edits.wrap` for a class or a module, without the search for aliases, which can take longer than a step."""
    wrapper = edits.intercept(owner, name, aliased=False)
    wrapper.call = functools.partial(weakly(edits, outside_graphs(handler)), wrapper.original)


class ObserverEdits(Edits):
    """Until it is undone, observers stay out of compiled code, copies and CUDA graphs, and `GRAPHS` follows graphs."""

    def __init__(self) -> None:
        super().__init__()
        if hasattr(compiler := sys.modules.get("torch._dynamo.convert_frame"), "_compile"):
            wrap_unaliased(self, compiler, "_compile", _compile)
        if "__getstate__" in vars(nn.Module):
            wrap_unaliased(self, nn.Module, "__getstate__", _state_without_observers)
        if torch.cuda.is_available():
            super().wrap(torch.cuda.CUDAGraph, "replay", GRAPHS.replay)
            for module in list(sys.modules.values()):
                if type(module) is ModuleType and callable(vars(module).get(_GRAPH_MAKER)):
                    wrap_unaliased(self, module, _GRAPH_MAKER, _make_graphed_callables)

    def wrap(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        super().wrap(owner, name, outside_graphs(handler))


def _entries_of_observers(state: Mapping[str, Any]) -> list[tuple[str, int]]:
    """In a module's `__dict__`: each table's name and key."""
    tables = ("_forward_pre_hooks", "_forward_hooks")
    hooks = [(name, key) for name in tables for key, hook in state.get(name, {}).items() if isinstance(hook, Observer)]
    return hooks + [(f"{name}_with_kwargs", key) for name, key in hooks]


def _state_without_observers(original: Original, module: nn.Module) -> dict[str, Any]:
    """A copy or a pickle would keep them for good."""
    state: dict[str, Any] = original(module)
    for name, key in _entries_of_observers(state):
        state[name] = type(state[name])(item for item in state[name].items() if item[0] != key)
    return state


@contextlib.contextmanager
def _without_observers(modules: Iterable[nn.Module], for_good: bool = False) -> Iterator[None]:
    entries = [(vars(module)[name], key) for module in modules for name, key in _entries_of_observers(vars(module))]
    lifted = [(table, key, table.pop(key)) for table, key in entries if key in table]
    try:
        yield
    finally:
        for table, key, hook in () if for_good else lifted:
            table[key] = hook


def _make_graphed_callables(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The original refuses a module that has hooks."""
    with _without_observers(list(_hooked)), GRAPHS.making_callables():
        return original(*args, **kwargs)


def _compile(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Code that was compiled with our hooks would be compiled again for each layer, and again after the check."""
    notices_new_hooks = not getattr(torch._dynamo.config, "skip_nnmodule_hook_guards", False)
    with _without_observers(list(_hooked), for_good=notices_new_hooks), plain_grad():
        return original(*args, **kwargs)


def hookable_modules(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """A hook anywhere in torch's encoder layer turns off its fused path, which rounds differently."""
    for prefix, root in roots.items():
        fused = {
            part for each in root.modules() if isinstance(each, nn.TransformerEncoderLayer) for part in each.modules()
        }
        yield from ((name, module) for name, module in root.named_modules(prefix=prefix) if module not in fused)


class Observer:
    """A hook that does nothing in compiled code, where it would break the graph, in a CUDA graph or in a copy."""

    def __init__(self, observe: Callable[..., None] | None = None) -> None:
        self._observe = observe

    def __call__(self, *args: Any) -> None:
        if not _is_compiling() and self._observe is not None and not GRAPHS.are_being_made():
            self._observe(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Observer, ()


def _call(guard: ContextManager[object], observe: Callable[..., None], *args: Any) -> None:
    with guard:
        observe(*args)


def _call_if_alive(guard: ContextManager[object], reference: weakref.ref[Callable[..., None]], *args: Any) -> None:
    if (observe := reference()) is not None:
        with guard:
            observe(*args)


class Hooks:
    """Observers only: whatever they return is dropped. They run inside `guard`, which may swallow their errors."""

    __slots__ = ("_guard", "_handles", "_observers")

    def __init__(self, guard: ContextManager[object] | None = None) -> None:
        self._guard = guard or contextlib.nullcontext()
        self._handles: list[RemovableHandle | Hooks] = []
        self._observers: list[Callable[..., None]] = []

    def child(self) -> Hooks:
        """Hooks that can be removed on their own, and are removed with these."""
        child = Hooks(self._guard)
        self._handles.append(child)
        return child

    def _guarded(self, observe: Callable[..., None], weak: bool = False) -> Callable[..., None]:
        if not weak:
            return functools.partial(_call, self._guard, observe)
        self._observers.append(observe)
        return functools.partial(_call_if_alive, self._guard, weakref.ref(observe))

    def _register(self, register: Callable[[Any], RemovableHandle], hook: Any) -> RemovableHandle:
        # The collector disables a handle that is garbage itself, and a dropped check could then not remove its hook.
        hook.handle = handle = register(hook)
        self._handles.append(handle)
        return handle

    def before_forward(self, module: nn.Module, observe: Callable[..., None]) -> None:
        """`observe` gets the module, its arguments and its keyword arguments."""
        self._on_module(module, module.register_forward_pre_hook, observe)

    def after_forward(self, module: nn.Module, observe: Callable[..., None]) -> None:
        """`observe` gets the result too."""
        self._on_module(module, module.register_forward_hook, observe)

    def _on_module(self, module: nn.Module, register: Callable[..., Any], observe: Callable[..., None]) -> None:
        if not isinstance(module, torch.jit.ScriptModule):
            self._register(functools.partial(register, with_kwargs=True), Observer(self._guarded(observe, weak=True)))
            _hooked.add(module)

    def on_gradient(
        self, tensor: torch.Tensor, observe: Callable[[Any], None], or_none: bool = False
    ) -> RemovableHandle:
        guarded = self._guarded(observe, weak=isinstance(tensor, nn.Parameter))
        return self._register(
            tensor.register_hook, unserializable_hook(functools.partial(_on_gradient, guarded, or_none))
        )

    def before_node(self, node: Any, observe: Callable[..., None]) -> None:
        """`observe` gets the gradients of the node's outputs, after all hooks on those tensors."""
        self._handles.append(node.register_prehook(Observer(self._guarded(observe))))

    def after_node(self, node: Any, observe: Callable[..., None]) -> None:
        """`observe` gets the gradients of the node's inputs, and those of its outputs."""
        self._handles.append(node.register_hook(Observer(self._guarded(observe))))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._observers.clear()


def _on_gradient(observe: Callable[[Any], None], or_none: bool, gradient: torch.Tensor | None) -> None:
    if GRAPHS.are_being_made():
        GRAPHS.note_training()
    elif or_none or gradient is not None:
        observe(gradient)


def only_observes(hook: Any) -> bool:
    """True of a tensor's hook that `Hooks` has registered."""
    return getattr(hook, "func", None) is _on_gradient
