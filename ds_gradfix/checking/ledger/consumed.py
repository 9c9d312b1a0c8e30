"""The samples of the gradients that the inner optimizer is about to use."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ...views.layout import Holding
from .samples import Samples, indices

ABSENT = -float("inf")  # in a row: this rank does not hold the element
LARGEST = 1e30  # in a row: not finite. A NaN would not survive a maximum over the ranks.
_NORM_CHUNK = 2**22  # longer sums lose digits on the CPU


def read_finite(samples: Samples, holdings: Sequence[Holding]) -> torch.Tensor:
    return samples.read(holdings, samples.row(ABSENT), if_not_finite=LARGEST)


class Consumed:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.before_first_step: Callable[[], object] = lambda: None  # called at an update's first `read`
        self.stepped = False
        self.masters: list[Holding] = []  # those that have been read
        self.claimed_norm: Any = 0.0  # of the whole gradient before clipping, as the framework has it
        self.gradients = samples.row()
        self.squares = self.gradients.new_zeros(len(samples.counts))

    def reset(self) -> None:
        self.masters, self.claimed_norm = [], 0.0
        self.stepped = False
        self.gradients.zero_()
        self.squares.zero_()

    def read(
        self,
        masters: Sequence[Holding],
        with_norms: bool,
        factor: torch.Tensor | float = 1.0,
        gradients: Sequence[Holding] | None = None,
    ) -> None:
        """`factor` is what the optimizer will itself multiply by. `gradients` are needed where no `.grad` has them."""
        if not self.stepped:
            self.before_first_step()
        self.stepped = True
        self.masters += masters
        gradients = _gradients_of(masters) if gradients is None else gradients
        self.gradients += self._samples.read(gradients, self._samples.row()) * factor
        if with_norms:
            self.count_in_norm(masters, factor)

    def count_in_norm(self, holdings: Sequence[Holding], factor: torch.Tensor | float = 1.0) -> None:
        """Add to `squares`, the only measure that covers whole gradients and not samples. Copies no dense one."""
        chunks: dict[torch.device, list[torch.Tensor]] = {}
        owners: dict[torch.device, list[int]] = {}
        for gradient, pieces in _gradients_of(holdings):
            for piece in pieces:
                if piece.length and (index := self._samples.index_of.get(piece.parameter)) is not None:
                    parts = _chunks(gradient.detach(), piece.offset, piece.length)
                    chunks.setdefault(gradient.device, []).extend(parts)
                    owners.setdefault(gradient.device, []).extend([index] * len(parts))
        for device, parts in chunks.items():
            norms = torch.stack(torch._foreach_norm(parts)).to(self.squares, non_blocking=True) * factor
            self.squares.index_add_(0, indices(owners[device], self.squares.device), norms.square())


def _gradients_of(holdings: Sequence[Holding]) -> list[Holding]:
    return [Holding(tensor.grad, pieces) for tensor, pieces in holdings if tensor.grad is not None]


def _chunks(gradient: torch.Tensor, offset: int, length: int) -> Sequence[torch.Tensor]:
    if gradient.is_sparse:
        return [gradient.coalesce().values()]
    if not gradient.is_contiguous():  # a parameter's own, and so held whole
        return [gradient]
    chunks: Sequence[torch.Tensor] = gradient.view(-1).narrow(0, offset, length).split(_NORM_CHUNK)
    return chunks
