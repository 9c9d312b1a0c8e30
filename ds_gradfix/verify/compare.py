"""Measure how far a rank's tensors are from the single-process reference."""

from __future__ import annotations

import hashlib
import math
from typing import Iterable, NamedTuple, Optional, Tuple

import torch

Row = Tuple[str, Optional[torch.Tensor], Optional[torch.Tensor]]  # name, got, wanted


class Comparison(NamedTuple):
    error: float  # the largest relative error
    where: str
    digest: str  # of every bit that the rank produced


def compare(rows: Iterable[Row]) -> Comparison:
    """Compare gradients or weight updates by norm. An absent one counts as zero, and a NaN as infinitely wrong."""
    pairs = [(name, _plain(got), _plain(wanted)) for name, got, wanted in rows]
    if not pairs:
        raise ValueError("a fixture must compare something on every rank")
    # A tensor that should be nearly zero is judged against the others, not against its own rounding noise.
    floor = 1e-3 * max(float(wanted.norm()) for _, _, wanted in pairs) or 1e-12
    digest, worst = hashlib.sha256(), (0.0, "")
    for name, got, wanted in pairs:
        digest.update(repr((name, got.flatten().tolist())).encode())
        error = float((got - wanted).norm()) / max(float(wanted.norm()), floor)
        if math.isnan(error) or (got.dim() and wanted.dim() and got.shape != wanted.shape):
            error = math.inf
        worst = max(worst, (error, name))
    return Comparison(*worst, digest.hexdigest())


def _plain(tensor: torch.Tensor | None) -> torch.Tensor:
    return torch.zeros((), dtype=torch.float64) if tensor is None else tensor.detach().cpu().double()
