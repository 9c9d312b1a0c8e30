"""The tangent of one piece of memory. As with autograd's own graph, a view has none apart from its base's."""

from __future__ import annotations

import functools
import math
from typing import Callable, FrozenSet, NamedTuple, Tuple

import torch

Origins = FrozenSet["TangentOrigin"]
Draw = Callable[[Tuple[int, ...]], torch.Tensor]  # gives a direction of that shape
NO_ORIGINS: Origins = frozenset()


class TangentOrigin(NamedTuple):
    """Something that a tensor was computed from, and that matters to the verdict."""

    is_followed: bool  # if not, the tangent is wrong
    name: str


def is_real_valued(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta


def kept_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a tangent. Those of fp16 tensors would overflow in fp16."""
    return dtype if dtype in (torch.bfloat16, torch.float64) else dtype.to_real() if dtype.is_complex else torch.float32


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def direction(seed: int, size: float, like: torch.Tensor) -> Draw:
    return functools.partial(_drawn, seed, size, like.device, kept_as(like.dtype))


def _drawn(seed: int, size: float, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Each row is a window on one run of normal numbers, with a sign of its own.

    Its elements are then uncorrelated, and it costs a product for each and not a random number, so it is never stored.
    """
    columns = shape[-1] if shape else 1
    rows = math.prod(shape[:-1])
    noise = torch.randn(2 * rows + columns, generator=torch.Generator().manual_seed(seed), device="cpu")
    noise = noise.mul_(size).bfloat16().to(device, dtype)  # the same values in every dtype
    return (noise[rows:].as_strided((rows, columns), (1, 1)) * noise[:rows, None].sign()).view(shape)


class Geometry(NamedTuple):
    """Where a tensor lies in its storage, counted in real numbers."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        if tensor.is_complex():
            strides = (*(2 * each for each in tensor.stride()), 1)
            return cls((*tensor.shape, 2), strides, 2 * int(tensor.storage_offset()))
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _copy(target: torch.Tensor, values: torch.Tensor) -> None:
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
        if size > 1 and not stride:  # expanded, which torch refuses to write
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)


def _laid_out(values: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    if values.stride() == geometry.stride and not values.storage_offset():
        return values
    image = torch.empty_strided(geometry.shape, geometry.stride, dtype=values.dtype, device=values.device)
    _copy(image, values)
    return image


class Reading(NamedTuple):
    """A tensor's tangent as it was at one moment."""

    image: torch.Tensor | None
    draw: Draw | None
    whole: Geometry
    part: Geometry
    is_complex: bool
    is_conj: bool

    @property
    def is_zero(self) -> bool:
        return self.image is None and self.draw is None

    def values(self) -> torch.Tensor | None:
        """Not to be written. None stands for zeros."""
        image = self.image if self.draw is None else _laid_out(self.draw(self.whole.shape), self.whole)
        if image is None:
            return None
        found = image.as_strided(self.part.shape, self.part.stride, self.part.offset - self.whole.offset)
        found = torch.view_as_complex(found) if self.is_complex else found
        return found.conj() if self.is_conj else found


class Tangent:
    """`image` is laid out as the base is. With `draw` it is drawn anew for each use, and with neither it is zero."""

    __slots__ = ("draw", "geometry", "image", "is_leaf", "is_shared", "origins", "round", "seal", "version")

    def __init__(self, base: torch.Tensor, origins: Origins = NO_ORIGINS, draw: Draw | None = None) -> None:
        self.geometry = Geometry.of(base) if is_dense(base) else Geometry((), (), 0)
        self.origins, self.draw = origins, draw
        self.image: torch.Tensor | None = None
        self.is_leaf = self.is_shared = False
        self.version = self.round = 0  # of the tensor, and of the recomputations, when it was written
        self.seal: torch.Tensor | None = None  # inside a Function: the sum of the values that it belongs to

    @property
    def has_slope(self) -> bool:
        return self.image is not None or self.draw is not None

    def read(self, tensor: torch.Tensor | None = None) -> Reading:
        """Of the base as it was written, unless a tensor is given."""
        if tensor is None or not self.has_slope:
            return Reading(self.image, self.draw, self.geometry, self.geometry, False, False)
        return Reading(self.image, self.draw, self.geometry, Geometry.of(tensor), tensor.is_complex(), tensor.is_conj())

    def hold(self, tensor: torch.Tensor) -> Reading:
        """A reading that later writes do not change."""
        self.is_shared = True
        return self.read(tensor)

    def write(self, tensor: torch.Tensor, values: torch.Tensor | None) -> None:
        """Takes `values` over."""
        part, dtype = Geometry.of(tensor), kept_as(tensor.dtype)
        if values is not None:
            values = as_reals(values.conj() if tensor.is_conj() else values).to(tensor.device, dtype)
        fills_it = math.prod(part.shape) == math.prod(self.geometry.shape) and part.offset == self.geometry.offset
        if part == self.geometry or (fills_it and tensor.is_contiguous()):
            self.image = None if values is None else _laid_out(values, part)
        elif values is not None or self.has_slope:
            image = self.read().values()
            if image is None or self.is_shared:
                own = torch.empty_strided(*self.geometry[:2], dtype=dtype, device=tensor.device)
                own.zero_() if image is None else _copy(own, image)
                image = own
            target = image.as_strided(part.shape, part.stride, part.offset - self.geometry.offset)
            target.zero_() if values is None else _copy(target, values)
            self.image = image
        self.draw, self.is_shared = None, False

    def sum_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of all the memory that this tangent belongs to, as bits, so that NaN equals NaN."""
        whole = as_reals(tensor.conj() if tensor.is_conj() else tensor).as_strided(*self.geometry)
        return whole.sum(dtype=torch.float32).view(torch.int32)
