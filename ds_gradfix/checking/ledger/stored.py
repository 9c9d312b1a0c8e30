"""Notice what a script does by hand to `.grad` between the framework's calls."""

from __future__ import annotations

import torch

from ...views.layout import whole
from .produced import Produced
from .samples import Samples


class Stored:
    """Clearing is followed in the ledger, and so is clipping. Any other change is noted as the likely cause."""

    def __init__(self, samples: Samples, produced: Produced, roundoff: float, follows_clipping: bool) -> None:
        self._samples, self._produced = samples, produced
        self._roundoff, self._follows_clipping = roundoff, follows_clipping
        self._left: torch.Tensor | None = None

    def read(self) -> torch.Tensor | None:
        """None where the framework keeps gradients out of the script's reach, as ZeRO-2 and ZeRO-3 do."""
        holdings = [
            whole(parameter, gradient)
            for parameter, numel in zip(self._samples.parameters, self._samples.numels)
            if (gradient := parameter.grad) is not None and gradient.numel() == numel == parameter.numel()
        ]
        return self._samples.read(holdings, self._samples.row()).nan_to_num_(1.0, 1.0, 1.0) if holdings else None

    def leave(self) -> None:
        """The script is about to have control."""
        self._left = self.read()

    def come_back(self) -> torch.Tensor | None:
        """The framework has control again. Returns, for each parameter, whether the script made another change."""
        before, self._left = self._left, None
        if before is None:
            return None
        now = self.read()
        now = torch.zeros_like(before) if now is None else now
        had, has = (self._samples.by_parameter(row.abs()) > 0 for row in (before, now))
        cleared = (had & ~has) | (had.any() & ~has.any())
        self._produced.clear(cleared[self._samples.owners])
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
