"""What all ranks saw of a step's gradients and weights, on the host."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

import torch

from ...views.layout import Holding
from ..checkers import Checkers
from ..ledger import MOST_LOSS_WEIGHTS, Ledger
from ..ledger.consumed import ABSENT, LARGEST, read_finite
from ..ledger.samples import floats
from ..report import LossWeight
from .catalogue import Catalogue


class Rules(NamedTuple):
    """What the framework is configured to do in this step."""

    number: int
    clip: float
    loss_scale: float
    accumulation: int
    skips_overflow: bool
    token_mean: str  # how to make the loss a mean over all tokens of a step
    averages_loss: bool = True  # over the data-parallel ranks; otherwise no size of the loss is the right one
    adds_losses: bool = False  # inside the model, out of sight of the loss's graph


class Range(NamedTuple):
    """The largest and the smallest value that any rank has in each slot. Both are zero where none has one."""

    high: torch.Tensor
    low: torch.Tensor
    held: torch.Tensor


class Weights(NamedTuple):
    model: Range
    masters: Range


class Evidence(NamedTuple):
    page: torch.Tensor  # of produced gradients, summed over the ranks
    used: Range
    weights: Weights  # before the update
    updated: Weights | None  # after it, if it has been made
    squares: torch.Tensor  # for each entry: the squared norm of its whole gradient, as the optimizer gets it
    arrived: torch.Tensor  # for each entry
    edited: torch.Tensor  # for each entry: the script changed its `.grad`
    bypassed: torch.Tensor  # for each entry: autograd came to it with no gradient
    holds_gradient: torch.Tensor  # for each entry: in `.grad` or `.main_grad`
    touched: bool  # the script changed gradients where the framework keeps them
    claimed_norm: float
    stepped: bool
    doubted: bool
    audit_is_clear: bool  # on every rank
    dropped_overflow: bool  # the script cleared a gradient that was not finite
    passes: int
    roundoff: float  # the largest relative error of one operation
    underflow: float  # the largest absolute error of one operation near zero
    loss_weights: list[LossWeight]


def roundoff_of(dtypes: Iterable[torch.dtype]) -> float:
    return float(max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes))) / 2


def _underflow_of(dtypes: Iterable[torch.dtype]) -> float:
    return float(max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)))


def read_weights(ledger: Ledger, after_update: bool) -> torch.Tensor:
    """Two of this rank's rows: the model's weights, and their master copies."""
    layout, samples = ledger.layout, ledger.samples
    weights: Sequence[Holding] = layout.weights()
    if layout.gathers_late:
        weights = [] if after_update else [weights[index] for index in ledger.produced.arrivals]
    masters = read_finite(samples, ledger.masters())
    model = masters if _are_same(weights, ledger.masters()) else read_finite(samples, weights)
    return torch.stack([model, masters])


def _are_same(these: Sequence[Holding], those: Sequence[Holding]) -> bool:
    """True without a wrapper, where the optimizer steps the model's own tensors."""
    return {id(each.tensor) for each in these} == {id(each.tensor) for each in those}


def _both_ways(catalogue: Catalogue, rows: torch.Tensor) -> torch.Tensor:
    """The rows and their negations, so that one maximum over the ranks gives the minimum too."""
    return catalogue.rows_to_compare(torch.cat([rows, rows.neg().masked_fill_(rows == ABSENT, ABSENT)]), ABSENT)


def _ranges(maxima: torch.Tensor) -> list[Range]:
    held = maxima != ABSENT
    highs, negated_lows = (maxima.masked_fill(~held, 0)).chunk(2)
    return list(map(Range, highs, -negated_lows, held))


def exchange_weights(rows: torch.Tensor, catalogue: Catalogue, checkers: Checkers) -> Weights:
    return Weights(*_ranges(*checkers.reduce(maxima=[_both_ways(catalogue, rows)])))


def exchange(
    ledger: Ledger, weights: torch.Tensor, rules: Rules, catalogue: Catalogue, checkers: Checkers, is_preview: bool
) -> Evidence:
    """A preview covers the masters that have been read so far."""
    used, totals = _used(ledger, ledger.consumed.masters if is_preview else ledger.masters()), _totals(ledger)
    page, totals, rows, scalars, losses = checkers.reduce(
        sums=[catalogue.rows_to_add(ledger.produced.page()), catalogue.totals_to_add(totals)],
        maxima=[_both_ways(catalogue, torch.cat([used[None], weights])), _scalars(ledger), _loss_weights(ledger)],
    )
    used_range, *weight_ranges = _ranges(rows)
    squares, elements, arrived, edited, bypassed, holds_gradient = totals
    stepped, doubted, is_auditing, passes, roundoff, underflow, dropped_overflow, touched, norm = scalars.tolist()
    return Evidence(
        page,
        used_range,
        Weights(*weight_ranges[:2]),
        Weights(*weight_ranges[2:]) if weight_ranges[2:] else None,
        squares / elements.round().clamp(min=1),  # `elements` counts the ranks that hold each element
        arrived > 0,
        edited > 0,
        bypassed > 0,
        holds_gradient > 0,
        bool(touched),
        norm,
        bool(stepped),
        bool(doubted),
        not is_auditing,
        bool(dropped_overflow),
        int(passes),
        roundoff,
        underflow / rules.loss_scale,
        [LossWeight(given / rules.loss_scale, wanted) for given, wanted in losses.T.tolist() if wanted != ABSENT],
    )


def _used(ledger: Ledger, masters: Sequence[Holding]) -> torch.Tensor:
    """A master that was not stepped, or had no gradient, has used zeros."""
    gradients = ledger.consumed.gradients.nan_to_num(LARGEST, LARGEST, LARGEST)
    return gradients.masked_fill_(~ledger.samples.held_by(masters), ABSENT)


def _totals(ledger: Ledger) -> torch.Tensor:
    samples = ledger.samples
    shares = [0.0] * len(samples.counts)
    for _, pieces in (*ledger.masters(), *ledger.layout.only_clipped()):
        for piece in pieces:
            if (index := samples.index_of.get(piece.parameter)) is not None:
                shares[index] += piece.length / samples.numels[index]
    arrived = [index in ledger.produced.arrivals for index in range(len(shares))]
    bypassed = [index in ledger.produced.passed_over for index in range(len(shares))]
    known = floats([shares, arrived, bypassed, ledger.hold_gradients], samples.device)
    return torch.cat([ledger.consumed.squares[None], known[:2], ledger.edited[None].float(), known[2:]])


def _scalars(ledger: Ledger) -> torch.Tensor:
    passes = max(ledger.produced.arrivals.values(), default=0)
    precision = roundoff_of(ledger.dtypes), _underflow_of(ledger.dtypes)
    flags = ledger.consumed.stepped, bool(ledger.doubts.reasons), not ledger.audit_is_clear
    known = floats([*flags, passes, *precision], ledger.layout.device)
    claimed_norm = torch.as_tensor(ledger.consumed.claimed_norm).to(known).reshape(())
    return torch.cat(
        [known, torch.stack([ledger.produced.dropped_overflow.float(), ledger.touched.float(), claimed_norm])]
    )


def _loss_weights(ledger: Ledger) -> torch.Tensor:
    table = torch.full((2, MOST_LOSS_WEIGHTS), ABSENT, dtype=torch.float32, device=ledger.layout.device)
    if ledger.loss_weights:
        given, wanted = zip(*ledger.loss_weights)
        rows = [torch.stack(given).to(table).nan_to_num(), floats(wanted, ledger.layout.device)]
        table[:, : len(given)] = torch.stack(rows)
    return table
