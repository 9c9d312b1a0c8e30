"""Compare the gradients that the optimizer uses with those that autograd produced."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..ledger.consumed import LARGEST
from ..ledger.produced import MISWEIGHTED, OPTIONAL, SQUARES, SUM
from .catalogue import Catalogue
from .evidence import Evidence

LEAST_TOLERANCE = 1e-5
GROSS = 0.25  # an error that no rounding excuses; a wider tolerance means nothing
_NORM_TOLERANCE = 2e-3  # a norm over billions of elements is summed in fp32
_LEAST_SAMPLES = 16  # for a scatter to mean anything
_CLIP_EPSILON = 1e-6  # PyTorch and both frameworks add it to the norm
_LEAST_GRADIENT = 1e-18  # the ledger's squares underflow below it


class GradientGaps(NamedTuple):
    """Each tensor has one value for each entry of the catalogue."""

    wrong: torch.Tensor
    ratio: torch.Tensor
    error: torch.Tensor
    allowed: torch.Tensor  # the largest `error` that passes
    seen: torch.Tensor  # some sample was not zero
    uneven: torch.Tensor  # the ranks that hold it have different gradients
    misweighted: torch.Tensor
    clipped: bool  # by the framework or by PyTorch
    kept_optional: bool
    factor_tolerance: float


def tolerance(evidence: Evidence, ranks: int) -> float:
    """Each addition may round by `roundoff` of its result, and the errors add up like a random walk."""
    return max(LEAST_TOLERANCE, 2 * evidence.roundoff * math.sqrt(evidence.passes + ranks + 4))


def _least_factor_tolerance(evidence: Evidence) -> float:
    """Roundings of sums cancel over many elements. Those of a few factors, such as one over the ranks, do not."""
    return max(LEAST_TOLERANCE, 6 * evidence.roundoff)


def compare(
    catalogue: Catalogue, evidence: Evidence, page: torch.Tensor, norm: float, clip: float, share: float
) -> GradientGaps:
    """`norm` is that of the whole gradient as it is used, and `share` the tolerance."""
    dropped = _compare(catalogue, evidence, page, norm, clip, share)
    if not dropped.wrong.any() or not page[OPTIONAL].any():
        return dropped
    page = page.clone()
    page[SUM] += page[OPTIONAL]
    page[SQUARES] += page[OPTIONAL].square()
    kept = _compare(catalogue, evidence, page, norm, clip, share)
    return dropped if kept.wrong.any() else kept._replace(kept_optional=True)


def _compare(
    catalogue: Catalogue, evidence: Evidence, page: torch.Tensor, norm: float, clip: float, share: float
) -> GradientGaps:
    high, low, held = evidence.used
    page = page.masked_fill(~held, 0)
    applied = _common_factor(catalogue, page[SUM], high) if clip else 1.0
    factor = _clipping_factor(applied, norm, clip, min(share, _least_factor_tolerance(evidence))) if clip else 1.0
    wanted = factor * page[SUM]
    used = high.where((high - wanted).abs() >= (low - wanted).abs(), low)  # the worse of the replicas
    # The tolerance goes by the size of the terms as well as of their sum, since the terms may cancel.
    size = factor * catalogue.total(page[SQUARES] + page[SUM].square()).sqrt()
    least = max(_LEAST_GRADIENT, evidence.underflow * share / evidence.roundoff)
    allowed = share * size + least * catalogue.total(held).sqrt()
    off, right = catalogue.norm(used - wanted), catalogue.norm(wanted)
    stray = factor * catalogue.norm(page[MISWEIGHTED])
    wrong, misweighted = ~(off <= allowed), stray > allowed
    is_clear = ~wrong & (least * catalogue.total(held).sqrt() < 0.1 * evidence.roundoff * size)  # of underflow
    shared, doubt = _shared_factor(catalogue, wanted, used, size.where(is_clear, math.inf))
    factor_tolerance = _least_factor_tolerance(evidence) + doubt
    if abs(shared - 1) > factor_tolerance:
        wrong |= is_clear & (right > share * size)
    is_finite = catalogue.total(used == LARGEST) == 0
    infinite = torch.full_like(off, math.inf)
    ratio = (catalogue.total(used * wanted) / right.square()).where(is_finite & (right > 0), infinite)
    error = (torch.maximum(off, stray) / torch.maximum(right, allowed)).nan_to_num(0.0).where(is_finite, infinite)
    return GradientGaps(
        wrong | misweighted,
        ratio,
        error,
        (allowed / torch.maximum(right, allowed)).nan_to_num(0.0),
        seen=(size > 0) | (off > 0),
        uneven=catalogue.norm(high - low) > allowed,
        misweighted=misweighted,
        clipped=bool(clip) and (factor < 1 or abs(norm / clip - 1) < 0.01),
        kept_optional=False,
        factor_tolerance=min(share, factor_tolerance),
    )


def _shared_factor(
    catalogue: Catalogue, wanted: torch.Tensor, used: torch.Tensor, sizes: torch.Tensor
) -> tuple[float, float]:
    """The factor that fits all parameters best, and how far chance could have moved it, going by their scatter."""
    x, y = ((row / sizes[catalogue.owners]).nan_to_num(0.0, 0.0, 0.0) for row in (wanted, used))
    if int(x.count_nonzero()) < _LEAST_SAMPLES:
        return 1.0, math.inf
    shared = float(x @ y / (x @ x))
    return shared, 5 * float((x * (y - shared * x)).norm() / (x @ x))


def _common_factor(catalogue: Catalogue, produced: torch.Tensor, used: torch.Tensor) -> float:
    """The median ratio, weighted so that neither one large gradient nor many that are all rounding can decide it."""
    squares = catalogue.total(produced.square())
    ratios = catalogue.total(used * produced) / squares
    known = ratios.isfinite()
    if not known.any():
        return 1.0
    ratios, order = ratios[known].sort()
    sizes = squares[known][order].sqrt()
    votes = sizes.clamp(max=float(sizes.max()) / 10).cumsum(0)
    return float(ratios[int((votes < votes[-1] / 2).sum())])


def _clipping_factor(applied: float, norm: float, clip: float, share: float) -> float:
    """What PyTorch would multiply by, if the framework has multiplied by `applied` and so arrived at `norm`."""
    if not (applied > 0 and math.isfinite(norm)):
        return 1.0
    wanted = min(1.0, clip / (norm / applied + _CLIP_EPSILON))
    at_the_limit = applied <= 1 and abs(norm / clip - 1) <= _NORM_TOLERANCE + share
    return applied if at_the_limit else wanted
