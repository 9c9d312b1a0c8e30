"""Notice what a script does by hand to `.grad` between the framework's calls."""

from __future__ import annotations

import torch

from ...views.layout import Holding, Piece
from .produced import Produced
from .samples import Samples


class Stored:
    """Clearing is followed in the ledger, and so is clipping. Any other change is noted as the likely cause."""

    def __init__(self, samples: Samples, produced: Produced, roundoff: float, follows_clipping: bool) -> None:
        self._samples, self._produced = samples, produced
        self._roundoff, self._follows_clipping = roundoff, follows_clipping
        self._pieces = [(Piece(id(each), 0, 0, numel),) for each, numel in zip(samples.parameters, samples.numels)]
        self._left: torch.Tensor | None = None
        self._versions: list[tuple[int, int]] = []

    def read(self) -> torch.Tensor | None:
        """None where the framework keeps gradients out of the script's reach, as ZeRO-2 and ZeRO-3 do."""
        holdings = [
            Holding(gradient, pieces)
            for parameter, pieces in zip(self._samples.parameters, self._pieces)
            if (gradient := parameter.grad) is not None and gradient.numel() == pieces[0].length
        ]
        return self._samples.read(holdings, self._samples.row(), if_not_finite=1.0) if holdings else None

    def leave(self, touched: bool = True) -> None:
        """The script is about to have control. `touched` says that the framework may have changed the gradients."""
        gradients = (parameter.grad for parameter in self._samples.parameters)
        versions = [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]
        if touched or versions != self._versions:
            self._left, self._versions = self.read() if versions else None, versions

    def come_back(self, touched: bool) -> torch.Tensor | None:
        """The framework has control again. Returns which gradients the script changed, except by clearing or clipping.

        `touched` says that the script's own code had a `.grad` in its hands: a change through `.data` has no version.
        """
        before = self._left
        if before is None:
            return None
        self.leave(touched)
        if self._left is before:
            return None
        now = torch.zeros_like(before) if self._left is None else self._left
        had, has = (self._samples.by_parameter(row.abs()) > 0 for row in (before, now))
        cleared = (had & ~has) | (had.any() & ~has.any())
        self._produced.drop(cleared[self._samples.owners])
        before = before * ~cleared[self._samples.owners]
        if self._follows_clipping:
            factor = self._common_factor(before, now)
            self._produced.rescale(factor)
            before = before * factor
        return self._samples.by_parameter(((now - before).abs() > 4 * self._roundoff * now.abs()).float()) > 0

    def _common_factor(self, before: torch.Tensor, now: torch.Tensor) -> torch.Tensor:
        factor = now.abs().sum() / before.abs().sum()
        is_common = (now - factor * before).abs().sum() <= max(4 * self._roundoff, 1e-5) * now.abs().sum()
        return factor.where(is_common & (factor < 1), torch.ones_like(factor))
