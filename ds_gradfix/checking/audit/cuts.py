"""Find the module at which backward stops short of a parameter."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import nn

from ..hooks import Hooks, hookable_modules

_DEEPEST_NESTING = 4


@dataclasses.dataclass
class _Side:
    """A module's inputs, or its outputs, over all calls."""

    has_tensors: bool = False
    has_graph: bool = False
    got_gradient: bool = False


@dataclasses.dataclass
class _Calls:
    with_autograd: bool = False
    in_dead_checkpoint: bool = False
    inputs: _Side = dataclasses.field(default_factory=_Side)
    outputs: _Side = dataclasses.field(default_factory=_Side)


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _DEEPEST_NESTING and value is not None:
        if dataclasses.is_dataclass(value):
            value = getattr(value, "__dict__", None)
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ():
            yield from tensors_in(item, depth + 1)


def _is_in_dead_checkpoint() -> bool:
    """Whether this runs in a framework's reentrant checkpoint that backward will skip, as no input needs a gradient.

    torch's own checkpoint does not count: it loses the gradient in a single process too, so the model is at fault.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals["ctx"]
            if "Checkpoint" in type(context).__name__:
                return not any(context.needs_input_grad) and not frame.f_globals["__name__"].startswith("torch.")
        frame = frame.f_back
    return False


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _holds(module: str, name: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


class Cuts:
    def __init__(self, roots: Mapping[str, nn.Module], hooks: Hooks) -> None:
        self._calls: dict[str, _Calls] = {}  # in the order in which the modules first returned
        self._kinds: dict[str, str] = {}
        self._tensor_hooks = hooks.child()
        self.ran_with_autograd = self.saw_fp16 = False
        for name, module in hookable_modules(roots):
            self._kinds[name] = type(module).__name__
            hooks.after_forward(module, functools.partial(self._returned, name))

    def _returned(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls = self._calls.setdefault(name, _Calls())
        if torch.is_grad_enabled():
            calls.with_autograd = self.ran_with_autograd = True
            self._observe(calls.inputs, (args, kwargs))
            self._observe(calls.outputs, output)
        elif module.training and not calls.with_autograd and not calls.in_dead_checkpoint:
            calls.in_dead_checkpoint = _is_in_dead_checkpoint()

    def _observe(self, side: _Side, value: Any) -> None:
        for tensor in tensors_in(value):
            self.saw_fp16 |= tensor.dtype is torch.float16
            side.has_tensors = True
            side.has_graph |= tensor.requires_grad
            if tensor.requires_grad and not side.got_gradient:
                with contextlib.suppress(RuntimeError):  # autograd refuses views whose base has changed since
                    self._tensor_hooks.on_gradient(tensor, lambda grad: setattr(side, "got_gradient", True))

    def end_step(self) -> None:
        self._tensor_hooks.remove()
        self.ran_with_autograd = False

    def is_lost_in_checkpoint(self, parameter: str) -> bool:
        calls = self._calls.get(_parent(parameter))
        return calls is not None and calls.in_dead_checkpoint and not calls.with_autograd

    def explain(self, parameters: Iterable[str]) -> dict[str, tuple[str | None, str]]:
        """For each parameter: the module that cuts off its gradient, if one is known, and the cause in words."""
        explain_once = functools.lru_cache(maxsize=None)(self._explain)
        return {name: explain_once(_parent(name)) for name in parameters}

    def _explain(self, owner: str) -> tuple[str | None, str]:
        if owner not in self._kinds:  # it has no hook
            return None, ""
        if owner not in self._calls:
            while _parent(owner) and not any(_holds(_parent(owner), name) for name in self._calls):
                owner = _parent(owner)
            return None, f"{self._label(owner)} was not seen to run" if self._calls else ""
        if not self._calls[owner].with_autograd:
            while owner and not (owner in self._calls and self._calls[owner].with_autograd):
                owner = _parent(owner)
            return self._cut(
                owner, "runs them under no_grad(), or in a reentrant checkpoint whose inputs need no gradient"
            )
        # Follow the forward pass from the owner, to the first module that the graph does not come out of.
        order = list(self._calls)
        for name in order[order.index(owner) :]:
            inputs, outputs = self._calls[name].inputs, self._calls[name].outputs
            if _holds(name, owner) or (inputs.has_graph and not inputs.got_gradient):
                if outputs.has_tensors and not outputs.has_graph:
                    return self._cut(name, "returns tensors that have no graph")
                if outputs.got_gradient:
                    return self._cut(name, "gets a gradient, but detaches or ignores what depends on them")
        return None, "no gradient came back to the model's output, from the loss or the next stage"

    def _cut(self, module: str, how: str) -> tuple[str, str]:
        return module, f"the graph is cut in {self._label(module)}, which {how}"

    def _label(self, module: str) -> str:
        return f"{module or 'the model'} ({self._kinds[module]})" if module in self._kinds else module or "the model"
