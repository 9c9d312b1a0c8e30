"""Collectives with a backward.

Every rank runs backward from its own copy of the loss. For a tensor that all ranks hold, the true gradient is then the
mean of the ranks' gradients. A collective whose backward sums them (`divisor` 1) leaves `world size` times the true
gradient in the split part before it; one that averages them leaves the true gradient.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction

from ....errors import GradfixError
from ....registry import Original
from . import PATCH
from .peers import lengths_on_all_ranks

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def _note_backward(matters_on_one_rank: bool = False) -> None:
    if not _is_compiling() and (matters_on_one_rank or dist.get_world_size() > 1):
        PATCH.changed_results()


class _Reduce(torch.autograd.Function):
    """The sum over the ranks, divided. Its backward is a `_Reduce` too, so that double backward works."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, divisor: int, backward_divisor: int) -> torch.Tensor:
        ctx.divisors = (backward_divisor, divisor)
        total = part.clone() if part.is_sparse else part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total if divisor == 1 else total.div_(divisor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        _note_backward()
        return _Reduce.apply(grad, *ctx.divisors), None, None


def reduced(grad: torch.Tensor, divisor: int) -> torch.Tensor:
    """Sum over the ranks, and divide, the gradient of a tensor that all of them hold."""
    _note_backward()
    return _Reduce.apply(grad, divisor, dist.get_world_size())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, dim: int, lengths: list[int], divisor: int) -> torch.Tensor:
        rank = dist.get_rank()
        ctx.own_part, ctx.divisor = (dim, sum(lengths[:rank]), lengths[rank]), divisor
        if min(lengths) < max(lengths):
            shape = list(part.shape)
            shape[dim] = max(lengths)
            part, unpadded = part.new_zeros(shape), part
            part.narrow(dim, 0, lengths[rank]).copy_(unpadded)
        parts = [torch.empty_like(part) for _ in lengths]
        dist.all_gather(parts, part)
        return torch.cat([padded.narrow(dim, 0, length) for padded, length in zip(parts, lengths)], dim)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        _note_backward(matters_on_one_rank=True)  # stock's gather cuts the graph
        return _Reduce.apply(grad, ctx.divisor, 1).narrow(*ctx.own_part), None, None, None


class ReduceInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, divisor: int) -> torch.Tensor:
        ctx.divisor = divisor
        # Shares the memory without being a view, which autograd would not let the model change in place.
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return reduced(grad, ctx.divisor), None


def needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


class Sum:
    """Takes the place of a config's "sum"."""

    def __init__(self, divisor: int) -> None:
        self.divisor = divisor

    def __call__(self, part: torch.Tensor, rank: int) -> torch.Tensor:
        if needs_gradient(part):
            return _Reduce.apply(part, 1, self.divisor)
        dist.all_reduce(part)
        return part


class Gather:
    """Takes the place of a config's "gather". Lengths along `fixed_dim` never change, so they are exchanged once."""

    def __init__(self, dim: int, divisor: int, fixed_dim: int | None) -> None:
        self.dim, self.divisor, self.fixed_dim = dim, divisor, fixed_dim
        self._lengths: list[int] = []

    def __call__(self, part: torch.Tensor, rank: int) -> torch.Tensor:
        length = part.shape[self.dim]
        if self.fixed_dim is None or (self.dim - self.fixed_dim) % part.dim():
            lengths = lengths_on_all_ranks(length, part.device)
        else:
            lengths = self._lengths = self._lengths or lengths_on_all_ranks(length, part.device, once=True)
            if lengths[rank] != length:
                raise GradfixError(f"a layer's output was {lengths[rank]} wide and is now {length}: resize, then shard")
        return _Gather.apply(part, self.dim, lengths, self.divisor)


class OwnAction:
    """A callable from the user's config. It may compute what it likes, but its own backward would double ours."""

    def __init__(self, action: Callable[..., Any], module_name: str) -> None:
        self.action, self.module_name = action, module_name

    def __call__(self, value: Any, rank: int) -> Any:
        result = self.action(value, rank=rank)
        if needs_gradient(value) and isinstance(result, torch.Tensor) and result is not value:
            if isinstance(result.grad_fn, BackwardCFunction):
                raise self._error(f"has a backward of its own ({type(result.grad_fn).__name__})")
            if result.is_floating_point() and not result.requires_grad:
                raise self._error("cuts the autograd graph")
        return result

    def _error(self, fault: str) -> GradfixError:
        return GradfixError(
            f"a tensor_parallel action on module {self.module_name!r} {fault}. Communicate through the actions 'sum' "
            f"and 'gather' alone or, if the config already gives right gradients, set DS_GRADFIX_DISABLE={PATCH.id}."
        )


def refuse_to_cut_the_graph(original: Original, collective: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The package's own collectives remain only in shards that we have not prepared, where no backward is right."""
    if needs_gradient(x):
        PATCH.acted()
        raise GradfixError(
            f"tensor_parallel's {type(collective).__name__} has no backward. Turn ds_gradfix on before the model is "
            "sharded, and name the collective in the config as 'sum' or 'gather', not inside a function. "
            "For inference, use torch.no_grad()."
        )
    return original(collective, x, *args, **kwargs)
