"""The gradient that the script's own loss receives, whatever the framework does to the loss first."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence

import torch

from ..hooks import Hooks


def has_graph(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None and value.layout is torch.strided


def as_list(value: Any) -> list[Any]:
    """For the roots or gradients of `torch.autograd.backward`. Unlike `views.graph.as_list`, it takes None."""
    return list(value) if isinstance(value, (list, tuple)) else [value]


def wanted_weight(engine: Any, backward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """The weight that `backward(engine, loss, *args, **kwargs)` asks for. Its signature differs between releases."""
    divides = vars(engine).get("scale_wrt_gas")
    if divides is None:
        by_position = dict(zip(list(inspect.signature(backward).parameters)[2:], args)) if args else {}
        divides = {**by_position, **kwargs}.get("scale_wrt_gas", True)
    return 1 / engine.gradient_accumulation_steps() if divides else 1.0


class Loss:
    """Stands in for the roots of a backward pass, with views that compute nothing."""

    def __init__(self, roots: Sequence[torch.Tensor], given: torch.Tensor | None = None) -> None:
        """`given` is the gradient that the script passes for the first root."""
        with torch.enable_grad():
            self.roots = [root.view_as(root) for root in roots]
        self._given = given
        # The hook must not refer to `self`: Python cannot collect a cycle through a graph that others have a share in.
        self._received: list[torch.Tensor] = []
        Hooks().on_gradient(self.roots[0], self._received.append)

    def factor(self) -> torch.Tensor | None:
        """What was received, over what was given. None if the pass did not get this far."""
        if not self._received:
            return None
        received, given = self._received[-1].detach(), self._given
        if given is None:
            return received.float().reshape(-1)[0]
        sizes = [torch.linalg.vector_norm(each.detach(), dtype=torch.float32) for each in (received, given)]
        return (sizes[0] / sizes[1]).where(sizes[1] > 0, torch.ones_like(sizes[1]))
