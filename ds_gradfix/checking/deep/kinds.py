"""What the name of one of torch's functions says about it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .torch_internals import namespace_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INERT = _names(
    "size dim numel stride element_size is_floating_point is_complex is_contiguous data_ptr storage_offset __len__ "
    "__hash__ __repr__ __format__ __deepcopy__ __reduce_ex__ backward grad retain_grad requires_grad_ share_memory_ "
    "squeeze_ unsqueeze_ t_ transpose_ record_stream register_post_accumulate_grad_hook _set_grad_enabled"
)
_ATTRIBUTES = _names("data T mT H mH real imag grad_fn")  # the others are inert
_IN_PLACE = _names("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__")
_ALLOCATING = _names("empty empty_like empty_strided new_empty new_empty_strided")
_SHAPED_LIKE = _names("zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full")
_ESCAPING = _names("item tolist numpy __array__ __float__ __dlpack__")
_ROUNDING = _names(
    "round floor ceil trunc sign sgn floor_divide __floordiv__ heaviside bernoulli bucketize argmax argmin"
)
_SELECTING = _names("clamp clip clamp_min clamp_max hardtanh relu minimum maximum")
SET_DATA = "data ="


class OperationKind(NamedTuple):
    name: str
    is_inert: bool  # it makes no values, or is followed further down, as a collective is
    is_custom: bool  # its backward is not torch's
    is_collective: bool  # a functional one, which is an operator
    is_in_place: bool
    overwrites: bool  # it does not read what it writes
    allocates: bool  # and leaves the memory as it was
    reads_values: bool
    detaches: bool
    lets_values_escape: bool
    rounds: bool
    may_cast: bool
    selects: bool
    attends: bool


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    if name == "__get__" and attribute in _ATTRIBUTES:
        return str(attribute)
    return SET_DATA if (name, attribute) == ("__set__", "data") else name


@functools.lru_cache(maxsize=4096)
def kind_of(function: Any) -> OperationKind:
    name, namespace = _name_of(function), namespace_of(function)
    module, is_custom_operator = getattr(function, "__module__", None) or "torch", namespace not in ("", "aten")
    ends_in_one_underscore = name.endswith("_") and not name.endswith("__")
    stem = name[:-1] if ends_in_one_underscore else name
    return OperationKind(
        f"{namespace}::{name}" if is_custom_operator else name,
        is_inert=name in _INERT or name in ("__get__", "__set__") or module.startswith("torch.distributed"),
        is_custom=is_custom_operator or not module.startswith("torch"),
        is_collective="c10d" in namespace,
        is_in_place=ends_in_one_underscore or name in _IN_PLACE,
        overwrites=name in ("__setitem__", "copy_", "zero_", "fill_"),
        allocates=name in _ALLOCATING,
        reads_values=name not in _ALLOCATING | _SHAPED_LIKE,
        detaches=stem in ("data", "detach"),
        lets_values_escape=name in _ESCAPING,
        rounds=stem in _ROUNDING,
        may_cast=name in ("to", "type", "int", "long", "short", "char", "byte"),
        selects=stem in _SELECTING,
        attends=name in ("scaled_dot_product_attention", "multi_head_attention_forward"),
    )
