"""Where tensors that all ranks hold enter a shard, or one of its layers."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import nn

from ....containers import replaced
from .collectives import ReduceInBackward, needs_gradient

_uncompiled = getattr(torch, "_disable_dynamo", lambda function: function)


class ReducingForward:
    """Becomes `module.forward`, and reduces the gradients of its inputs over the ranks.

    Not a hook, because peft and others call `forward` directly; not a closure, because shards are copied and pickled.
    """

    def __init__(self, module: nn.Module, divisor: int, first: Callable[[nn.Module], None] | None = None) -> None:
        self.module, self.divisor, self.first = module, divisor, first
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        """How transformers finds the model's signature."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = self._enter(args, kwargs)
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)  # Dynamo mistakes the bound method for `self`

    @_uncompiled  # traced, it would not see that a parameter has its hook, and would add another
    def _enter(self, args: Any, kwargs: Any) -> Any:
        if self.first is not None:
            self.first(self.module)
        return replaced((args, kwargs), torch.Tensor, self._entered, seen={})

    def _entered(self, tensor: torch.Tensor) -> torch.Tensor:
        return ReduceInBackward.apply(tensor, self.divisor) if needs_gradient(tensor) else tensor
