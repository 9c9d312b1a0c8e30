"""The tangents of those of torch's operations that forward mode gets wrong, or is too slow for."""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence

import torch
import torch.nn.functional as F

from ...containers import found_in
from .derivatives import widened
from .tangents import kept_as

_LEAST_ROWS, _CHUNKS = 32, 8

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


def _as(dtype: torch.dtype, factor: Any) -> Any:
    return factor.to(dtype) if torch.is_tensor(factor) else factor


def _product(multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Rule:
    """Spares the product itself, and stays in bf16, where a GPU multiplies matrices many times faster."""

    def rule(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
        if kwargs or result.is_complex() or len(args) < 2:
            return None
        (left, right, *bias), dtype = args, kept_as(result.dtype)
        pairs = [(of(left), right), (left, of(right))]
        terms = [multiply(_as(dtype, a), _as(dtype, b)) for a, b in pairs if a is not None and b is not None]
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


def _written_at(
    places: torch.Tensor, result: torch.Tensor, old: torch.Tensor | None, new: torch.Tensor
) -> torch.Tensor:
    """Of several values for one place only one lands, but torch gives each the gradient. So their tangents add up."""
    flat = torch.zeros(result.numel(), dtype=new.dtype, device=new.device) if old is None else old.to(new).flatten()
    places = places.flatten()
    return flat.index_fill(0, places, 0).index_add_(0, places, new.flatten()).view(result.shape)


def _places_in(tensor: torch.Tensor) -> torch.Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)


def _assigned(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    if kwargs or len(args) != 3 or result.is_complex() or (new := of(args[2])) is None:
        return None
    if not any(each.dtype is not torch.bool for each in found_in(args[1], torch.Tensor)):
        return None
    places = _places_in(result)[args[1]]
    spread = torch.empty(places.shape, dtype=kept_as(result.dtype), device=result.device)
    spread[...] = new
    return _written_at(places, result, of(args[0]), spread)


def _scattered(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    given = dict(zip(("input", "dim", "index", "src"), args), **kwargs)
    if "reduce" in given or result.is_complex() or (new := of(given.get("src"))) is None:
        return None
    places = _places_in(result).gather(given["dim"], given["index"])
    return _written_at(places, result, of(given["input"]), new[tuple(map(slice, places.shape))])


def _attended(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    """A few queries at a time. Forward mode would hold all the scores, which the real kernel never does."""
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args), **kwargs)
    inputs, mask = [given[name] for name in ("query", "key", "value")], given.get("attn_mask")
    if given.get("dropout_p") or result.dtype is torch.float64 or (mask is not None and type(mask) is not torch.Tensor):
        return None
    repeats = [result.shape[-3] // each.shape[-3] if given.get("enable_gqa") else 1 for each in inputs]
    query, key, value = map(_for_each_head, inputs, repeats)
    tangents = (torch.zeros_like(each) if (tangent := of(each)) is None else tangent for each in inputs)
    moved_query, moved_key, moved_value = map(_for_each_head, tangents, repeats)
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    queries, keys = query.shape[-2], key.shape[-2]
    masks = [each if each is None else each.expand(*each.shape[:-2], queries, keys) for each in (mask, of(mask))]
    tangent = torch.empty_like(result, dtype=kept_as(result.dtype))
    at_once = max(_LEAST_ROWS, queries * query.shape[-1] // keys)
    for rows in (slice(start, start + at_once) for start in range(0, queries, at_once)):
        own_mask, moved_mask = (each if each is None else each[..., rows, :] for each in masks)
        scores = (query[..., rows, :] @ key.mT).mul_(scale)
        if given.get("is_causal"):
            own_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_(rows.start)
        if own_mask is not None:
            scores = scores.masked_fill(~own_mask, -torch.inf) if own_mask.dtype is torch.bool else scores + own_mask
        weights = scores.softmax(-1).nan_to_num_(0.0)
        moved = (moved_query[..., rows, :] @ key.mT).add_(query[..., rows, :] @ moved_key.mT).mul_(scale)
        moved = (moved if moved_mask is None else moved + moved_mask) * weights
        tangent[..., rows, :] = moved.sub_(weights * moved.sum(-1, keepdim=True)) @ value + weights @ moved_value
    return tangent


def _for_each_head(tensor: torch.Tensor, repeats: int) -> torch.Tensor:
    return (tensor if repeats == 1 else tensor.repeat_interleave(repeats, -3)).float()


def _entropy(args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor, of: TangentOf) -> torch.Tensor | None:
    """A few tokens at a time, since the logits may be most of a step's memory."""
    (logits, targets), reduction = args, kwargs["reduction"]
    is_special = any(kwargs[name] is not None for name in ("weight", "size_average", "reduce"))
    if is_special or kwargs["label_smoothing"] or logits.dim() < 2 or targets.is_floating_point():
        return None
    if (moved := of(logits)) is None:
        return None
    counts, losses = targets != kwargs["ignore_index"], []
    for own_logits, own_moved, own_targets in zip(*(each.chunk(_CHUNKS) for each in (logits, moved, targets * counts))):
        mean = own_logits.softmax(1, dtype=widened(logits.dtype)).mul_(own_moved).sum(1)
        losses.append(mean - own_moved.gather(1, own_targets.long().unsqueeze(1)).squeeze(1))
    each = torch.cat(losses).masked_fill_(~counts, 0)
    return each if reduction == "none" else each.sum() / (counts.sum() if reduction == "mean" else 1)


def _methods(*names: str) -> list[Any]:
    return [getattr(owner, name) for owner in (torch, torch.Tensor) for name in names if hasattr(owner, name)]


_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda", "clone", "contiguous")
RULES: dict[Any, Rule] = {
    **dict.fromkeys(filter(callable, _methods(*_CASTS)), _copied),
    **dict.fromkeys(_methods("matmul", "__matmul__", "mm", "bmm"), _product(torch.matmul)),
    **dict.fromkeys(_methods("mul", "__mul__", "__rmul__"), _product(torch.mul)),
    **dict.fromkeys(_methods("add", "__add__"), _sum),
    **dict.fromkeys(_methods("__setitem__", "index_put", "index_put_"), _assigned),
    **dict.fromkeys(_methods("scatter", "scatter_"), _scattered),
    F.linear: _product(F.linear),
    F.embedding: _embedded,
    F.cross_entropy: _entropy,
    F.scaled_dot_product_attention: _attended,
}
