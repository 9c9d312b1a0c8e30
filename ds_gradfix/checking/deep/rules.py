"""The tangents of those of torch's operations that forward mode gets wrong, or is too slow for."""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence

import torch
import torch.nn.functional as F

from .tangents import kept_as

TangentOf = Callable[[Any], Optional[torch.Tensor]]
# Gets the arguments, the keyword arguments, the result, and the way to an argument's tangent. None: it does not apply.
Rule = Callable[[Sequence[Any], "dict[str, Any]", torch.Tensor, TangentOf], Optional[torch.Tensor]]


class NoSlope(Exception):
    """The operation's backward is not its derivative, as torch's documentation says."""


def _copied(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    """Forward mode would round the tangent to the new dtype, and overflow in fp16."""
    tangent = of(args[0]) if args else None
    if tangent is None or tangent.is_complex() or result.is_complex():
        return None
    return tangent.to(result.device, kept_as(result.dtype), copy=True)


def _product(multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Rule:
    """Spares the product itself, and stays in bf16, where a GPU multiplies matrices many times faster."""

    def rule(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
        if kwargs or result.is_complex() or len(args) < 2 or not all(map(torch.is_tensor, args[:2])):
            return None
        (left, right, *bias), dtype = args, kept_as(result.dtype)
        pairs = [(of(left), right), (left, of(right))]
        terms = [multiply(a.to(dtype), b.to(dtype)) for a, b in pairs if a is not None and b is not None]
        if not terms:
            return None
        for term in (*terms[1:], *map(of, bias)):
            if term is not None:
                terms[0] += term
        return terms[0]

    return rule


def _sum(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    tangents = [each for each in map(of, args) if each is not None]
    if kwargs or len(args) != 2 or result.is_complex() or any(each.shape != result.shape for each in tangents):
        return None
    return None if not tangents else tangents[0] + tangents[1] if len(tangents) == 2 else tangents[0].clone()


def _embedded(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    """The padding row gets no gradient, although the result depends on it."""
    if kwargs.get("scale_grad_by_freq"):
        raise NoSlope
    (indices, weight), padding = args[:2], kwargs.get("padding_idx", args[2] if len(args) > 2 else None)
    if (table := of(weight)) is None:
        return None
    rows = F.embedding(indices, table)
    return rows if padding is None else rows.masked_fill_((indices == padding % len(weight))[..., None], 0)


def _methods(*names: str) -> list[Any]:
    return [getattr(owner, name) for owner in (torch, torch.Tensor) for name in names if hasattr(owner, name)]


_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda", "clone", "contiguous")
RULES: dict[Any, Rule] = {
    **dict.fromkeys(filter(callable, _methods(*_CASTS)), _copied),
    **dict.fromkeys(_methods("matmul", "__matmul__", "mm", "bmm"), _product(torch.matmul)),
    **dict.fromkeys(_methods("mul", "__mul__"), _product(torch.mul)),
    **dict.fromkeys(_methods("add", "__add__"), _sum),
    F.linear: _product(F.linear),
    F.embedding: _embedded,
}
