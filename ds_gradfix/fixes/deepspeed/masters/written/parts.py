"""Compare weights with their master copy, and carry them over to it."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, NamedTuple, Sequence

import torch

from .....views.layout import Piece
from .....views.zero import travels_in

_CHUNK = 2**24  # elements compared at a time, which bounds the memory that a comparison takes


class Part(NamedTuple):
    """What this rank's master copy holds of one parameter, beside the model's values for the same elements."""

    param: Any
    master: torch.Tensor
    piece: Piece
    values: torch.Tensor

    def chunks(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        master, values = self.master.detach(), self.values
        if master.is_contiguous():
            master = master.view(-1).narrow(0, self.piece.offset, self.piece.length)
        else:  # the copy of one whole weight, such as a convolution's in channels_last
            values = values.view(master.shape)
        return zip(master.split(_CHUNK), values.split(_CHUNK))

    def difference(self, kept: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """One chunk's values minus its rounded master. ZeRO-3 may have handed the script a coarser dtype."""
        kept = kept.to(values.device, values.dtype)
        found = values - kept
        if hasattr(self.param, "ds_tensor") and (coarse := travels_in(self.param)) != values.dtype:
            from_coarse = values - kept.to(coarse)
            found = torch.where(from_coarse.abs() < found.abs(), from_coarse, found)
        return found


def _sizes(part: Part) -> torch.Tensor:
    """The largest difference from the rounded master, the largest value, and the 2-norms of both."""
    rows = []
    for kept, values in part.chunks():
        both = (part.difference(kept, values), values)
        norms = [torch.linalg.vector_norm(each, order, dtype=torch.float32) for order in (math.inf, 2) for each in both]
        rows.append(torch.stack(norms))
    table = torch.stack(rows)
    return torch.cat([table[:, :2].amax(0), table[:, 2:].norm(dim=0)])


def written_among(parts: Sequence[Part], precision: torch.dtype | None = None) -> list[Part]:
    """The parts that differ from their master, unless all differences are roundings in their dtype or `precision`.

    Noise that was added and taken off again leaves roundings, also in a tensor that is far smaller than the noise. So
    the changed tensors are measured together.
    """
    sizes = torch.stack([_sizes(part).to(parts[0].values.device) for part in parts]).tolist() if parts else []
    changed = [(part, row) for part, row in zip(parts, sizes) if row[0] != 0]
    if not changed:
        return []
    eps = max(torch.finfo(precision or part.values.dtype).eps for part, _ in changed)
    differences, values, difference_norms, norms = zip(*(row for _, row in changed))
    if max(differences) <= 2 * eps * max(values) and math.hypot(*difference_norms) <= eps * math.hypot(*norms):
        return []
    return [part for part, _ in changed]


def adopt(part: Part) -> None:
    """Copy the weight to its master. Elements that still equal the rounded master keep their full precision."""
    for kept, values in part.chunks():
        values = values.to(kept.device)
        kept.copy_(torch.where(part.difference(kept, values) != 0, values.to(kept.dtype), kept))


@contextlib.contextmanager
def adopted_meanwhile(parts: Sequence[Part]) -> Iterator[None]:
    """Adopt the weights for the length of the block, and keep the masters' own values on the host until then."""
    set_aside = [(kept, kept.to("cpu", copy=True)) for part in parts for kept, _ in part.chunks()]
    try:
        for part in parts:
            adopt(part)
        yield
    finally:
        for kept, values in set_aside:
            kept.copy_(values)
