"""All that a receiver must know about a message before its tensors arrive, and its form on the wire."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import torch

from ..errors import BoundaryError
from .structure import builder

MAX_BYTES = 1 << 20
MAX_DIMENSIONS = 64
MAX_ELEMENTS = 1 << 40
ALIGNMENT = 64  # as torch allocates; BLAS results can depend on it
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the dimensions as they lie in memory, outermost first; empty if contiguous
    requires_grad: bool
    on_host: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(torch._utils._element_size(self.dtype))

    @property
    def strides(self) -> tuple[int, ...]:
        strides, step = [0] * len(self.shape), 1
        for dimension in reversed(self.order or range(len(self.shape))):
            strides[dimension] = step
            step *= max(self.shape[dimension], 1)
        return tuple(strides)


class Description(NamedTuple):
    skeleton: Any
    tensors: tuple[TensorSpec, ...]
    twins: tuple[int, ...] = ()  # the tensors that share memory with another on the sender
    whole_shape: tuple[int, ...] | None = None  # set if the first tensor is one slice of a tensor of this shape


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """A transposed or channels-last tensor keeps its layout. One with gaps or repeats arrives contiguous."""
    if tensor.is_contiguous():
        return ()
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else ()


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def encode(description: Description, sender: str) -> bytes:
    text = json.dumps(description, default=str, separators=(",", ":")).encode()
    if len(text) > MAX_BYTES:
        raise BoundaryError(
            f"{sender} cannot send its output: describing it takes {len(text)} bytes, and the limit is {MAX_BYTES}. "
            "Put long lists and strings in tensors."
        )
    return text


def decode(text: bytes, sender: str) -> Description:
    try:
        if len(text) > MAX_BYTES:
            raise ValueError(f"it has {len(text)} bytes, and the limit is {MAX_BYTES}")
        skeleton, specs, twins, whole_shape = json.loads(text)
        tensors = tuple(_spec(*fields) for fields in specs)
        builder(skeleton, len(tensors))
        if not set(twins) <= set(range(len(tensors))) or (whole_shape is not None and not tensors):
            raise ValueError("it refers to a tensor that it does not list")
        return Description(skeleton, tensors, tuple(twins), None if whole_shape is None else _shape(whole_shape))
    except RecursionError:
        problem = "it is nested too deeply"
    except json.JSONDecodeError as error:
        problem = f"it is cut short or garbled at byte {error.pos}"
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        problem = str(error) if isinstance(error, ValueError) else f"it is malformed ({error!r:.80})"
    raise BoundaryError(f"refused a description from {sender}: {problem}")


def _shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > MAX_DIMENSIONS or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"{sizes!r:.80} is not a shape")
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise ValueError(f"the shape {sizes!r:.80} has more than {MAX_ELEMENTS} elements")
    return tuple(sizes)


def _spec(dtype: Any, shape: Any, order: Any, requires_grad: Any, on_host: Any) -> TensorSpec:
    if dtype not in _DTYPES:
        raise ValueError(f"this release of torch has no dtype {dtype!r:.80}")
    spec = TensorSpec(_DTYPES[dtype], _shape(shape), tuple(order), bool(requires_grad), bool(on_host))
    if spec.order and sorted(spec.order) != list(range(len(spec.shape))):
        raise ValueError(f"{order!r:.80} is not an order of {len(spec.shape)} dimensions")
    if spec.requires_grad and not (spec.dtype.is_floating_point or spec.dtype.is_complex):
        raise ValueError(f"a {dtype} tensor cannot require a gradient")
    return spec
