"""Find the module and the pass in which a collective of the model's own is called."""

from __future__ import annotations

import collections
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import torch

from .....views.graph import is_in_a_pass


class Callers:
    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._trainer = threading.get_ident()
        self._passes: collections.Counter[bool] = collections.Counter()  # with gradients, and without
        self._has_gradients = True

    def add(self, model: torch.nn.Module, suffix: str) -> None:
        self._names.update({module: (name or "the model") + suffix for name, module in model.named_modules()})

    def knows(self, module: torch.nn.Module) -> bool:
        return module in self._names

    def count_pass(self) -> None:
        self._has_gradients = torch.is_grad_enabled()
        self._passes[self._has_gradients] += 1

    def restart_count(self) -> None:
        """Call it only where all ranks are known to be at the same point between passes."""
        self._passes.clear()

    def is_training_thread(self) -> bool:
        return threading.get_ident() == self._trainer or is_in_a_pass()

    def place(self) -> str:
        """The module and pass that the caller is in, or an empty string outside the modules of the team's models."""
        name = self._running_module() or self._module_in_backward()
        has_gradients = self._has_gradients or is_in_a_pass()
        return name and f"{name} (pass {self._passes[has_gradients]}{'' if has_gradients else ' without gradients'})"

    def _running_module(self) -> str:
        """Reads Python's stack. DeepSpeed's keeps modules that an error, or a checkpoint's early stop, has left."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            module = frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None
            if isinstance(module, torch.nn.Module) and self.knows(module):
                return self._names[module]
            frame = frame.f_back
        return ""

    def _module_in_backward(self) -> str:
        """ZeRO-3 puts a node at the outputs and the inputs of each module. Find inputs that come before any outputs."""
        waiting: list[Any] = [torch._C._current_autograd_node()] if is_in_a_pass() else []
        seen, entered = set(), set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if node.name().startswith("PreBackwardFunction"):
                entered.add(node.module)
            elif node.name().startswith("PostBackwardFunction") and node.module not in entered:
                return f"the backward of {self._names[node.module]}" if self.knows(node.module) else ""
            waiting += [following for following, _ in node.next_functions]
        return ""
