"""Judge the deep step: each custom Function by itself, and then the whole backward pass over all ranks."""

from __future__ import annotations

import math
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch

from ...views.layout import Sharing
from ..audit.findings import listed
from ..checkers import Checkers
from ..deep.books import Books, Role
from ..deep.trace import Trace
from ..ledger import Ledger
from ..ledger.samples import floats
from ..options import CUSTOM_BACKWARD, SLOPE
from ..report import Depth, Mismatch
from . import fluxes
from .balance import Balance, balance_of, how_far, margin, percent, place_and_cause
from .catalogue import Catalogue
from .fluxes import Names, Sums

# What rounding may do to one call's flux, by the coarsest dtype that the step computes in.
_ROUNDING = {torch.bfloat16: 0.007, torch.float16: 0.001, torch.float32: 0.00005, torch.float64: 0.00005}
_UNEXPLAINED = 4  # times what is allowed: below that, an error with no suspect may be torch's own rounding
_MOST_LINES = 8  # of notes, and of gaps
_ONLY_FOR_ONE = " if it gets 0.5. It got 1 in this step, but will not once the loss is divided or scaled"
_FUNCTION_REMEDY = (
    "Hold it against autograd on its forward: it must have every term, and be multiplied by the gradient that it gets"
)


class DeepJudgement(NamedTuple):
    depth: Depth
    findings: Sequence[Mismatch] = ()
    notes: Sequence[str] = ()
    gaps: Sequence[str] = ()


class _Extremes(NamedTuple):
    """The largest value that any rank has of each."""

    turns: float
    negated_turns: float  # of the ranks that have run a pass
    rounding: float
    measure: float
    may_have_node_hooks: float


def _rounding(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    least = _ROUNDING[torch.float16 if device.type == "cuda" else torch.float32]  # cuDNN computes fp32 in TF32
    return max([least, *(_ROUNDING.get(dtype.to_real(), math.inf) for dtype in dtypes)])


class DeepJudge:
    """All ranks that check must make the same calls."""

    def __init__(self, ledger: Ledger, checkers: Checkers, catalogue: Catalogue, sharing: Sharing, step: int) -> None:
        self._ledger, self._checkers, self._catalogue = ledger, checkers, catalogue
        self._sharing, self._step, self._device = sharing, step, ledger.layout.device

    def judge(self, trace: Trace) -> DeepJudgement:
        if failures := self._checkers.pool([trace.failure] * bool(trace.failure)):
            return self._without_verdict(failures[0].value)
        books, measures = trace.books, fluxes.measures_of(trace.books)
        names = Names.merged(each.value for each in self._checkers.pool([Names.of(books)]))
        most = self._extremes(books, measures)
        if not most.turns or math.isinf(most.rounding):
            return self._without_verdict(
                "it computes in fewer than 16 bits" if most.turns else "it saw no backward pass"
            )
        passes, judged, tried, chosen, joint = self._summed(books, measures, names, most)
        are_finite = passes.isfinite().all(2).all(0)  # a script may drop the other passes
        if not are_finite.any():
            return self._without_verdict("its derivatives are not finite")
        balances = (balance_of(each[are_finite], most.rounding, self._sharing, names) for each in passes)
        worst = max(balances, key=lambda each: (each.is_lost_on_the_way, each.error / each.allowed))
        findings = [
            *self._wrong_functions(names.judged, judged, most.rounding, ""),
            *self._wrong_functions(names.judged, tried, most.rounding, _ONLY_FOR_ONE),
        ]
        reason = _doubt_about(worst, names, bool(most.may_have_node_hooks))
        if not reason and (worst.is_lost_on_the_way or worst.error > worst.allowed):
            place, cause = place_and_cause(worst, names, joint[:, are_finite])
            cause = f"the gradient is off the loss's slope by about {percent(worst.error)}: {cause}"
            findings.append(Mismatch(place, self._step, worst.ratio, worst.error, cause, of=SLOPE))
        notes = [
            f"{name} changes the gradient, which is taken to be meant"
            for name, row in zip(names.chosen, chosen.tolist())
            if row[fluxes.DEFECTS] > (margin(1) * most.rounding) ** 2 * row[fluxes.SIZES]
        ]
        depth = self._depth(books, names, worst, reason)
        return DeepJudgement(depth, findings, notes[:_MOST_LINES], names.gaps[:_MOST_LINES])

    def _without_verdict(self, reason: str) -> DeepJudgement:
        return DeepJudgement(Depth(self._step, reason=reason))

    def _extremes(self, books: Books, measures: list[list[float]]) -> _Extremes:
        largest = max((abs(value) for measure in measures for value in measure if math.isfinite(value)), default=0.0)
        rounding = _rounding(books.dtypes, self._device)
        own = _Extremes(books.turn, -(books.turn or math.inf), rounding, largest, books.may_have_node_hooks)
        return _Extremes(*self._checkers.reduce(maxima=[floats(own, self._device)])[0].tolist())

    def _summed(self, books: Books, measures: list[list[float]], names: Names, most: _Extremes) -> list[torch.Tensor]:
        turns = int(most.turns) if most.turns == -most.negated_turns else 1  # or else the passes cannot be paired
        shares = fluxes.shares_of(books.entries, measures, self._sharing.tensor_group)
        in_range = [[value / (most.measure or 1) for value in each] for each in measures]  # of fp32, when squared
        sums = Sums(books.entries, in_range, shares)
        tables = (
            sums.of_passes(turns),
            sums.of_calls(Role.JUDGED, names.judged),
            sums.of_calls(Role.TRIED, names.judged),
            sums.of_calls(Role.CHOSEN, names.chosen),
            sums.of_joint_calls(names.joint, turns),
        )
        return self._checkers.reduce([each.to(self._device, torch.float32) for each in tables])

    def _wrong_functions(
        self, names: Sequence[str], table: torch.Tensor, rounding: float, when: str
    ) -> Iterator[Mismatch]:
        for name, (defects, sizes, doubts, products, received, calls) in zip(names, table.tolist()):
            if calls and defects > margin(calls) ** 2 * (rounding**2 * sizes + doubts):
                ratio, error = products / received if received else math.inf, math.sqrt(defects / sizes)
                how = how_far(error, ratio, defects, received, calls)
                cause = f"the backward of {name} {how}{when}. {_FUNCTION_REMEDY}"
                yield Mismatch(name, self._step, ratio, error, cause, of=CUSTOM_BACKWARD)

    def _depth(self, books: Books, names: Names, balance: Balance, reason: str) -> Depth:
        unjudged = {entry.call for entry in books.entries if entry.call.role is Role.UNJUDGED}
        covered, parameters = self._coverage(books.reached.difference(*(call.parameters for call in unjudged)))
        (counts,) = self._checkers.reduce([floats([books.operations, len(unjudged)], self._device)])
        operations, unfollowed = map(int, counts.tolist())
        functions = len({*names.judged, *names.joint}.difference(names.collectives))
        if not (covered or reason):
            reason = f"it covers no parameter ({listed(names.gaps) if names.gaps else 'it saw none get a gradient'})"
        figures = operations, unfollowed, functions, balance.error, balance.allowed
        return Depth(self._step, covered, parameters, *figures, reason)

    def _coverage(self, covered: set[int]) -> tuple[int, int]:
        """How many parameters are covered on all their ranks, and how many got a gradient."""
        parameters, arrivals = self._ledger.samples.parameters, self._ledger.produced.arrivals
        trained = [index in arrivals for index in range(len(parameters))]
        missed = [is_trained and id(each) not in covered for is_trained, each in zip(trained, parameters)]
        (totals,) = self._checkers.reduce([self._catalogue.totals_to_add(floats([trained, missed], self._device))])
        every, left_out = ({(each.name, each.stage) for each in self._catalogue.where(row > 0)} for row in totals)
        return len(every - left_out), len(every)


def _doubt_about(balance: Balance, names: Names, may_have_node_hooks: bool) -> str:
    """Why the balance decides nothing, if it does not."""
    if names.unfollowed:
        return f"the loss depends on work that it did not see ({listed(names.unfollowed)})"
    if balance.is_lost_on_the_way or balance.error <= balance.allowed or names.fruitless:
        return ""
    if may_have_node_hooks:
        return f"the slope is off by {percent(balance.error)}, which a hook on a grad_fn may mean"
    if not (names.joint or names.collectives) and balance.error <= _UNEXPLAINED * balance.allowed:
        return f"the slope is off by {percent(balance.error)}, which the rounding of torch's own operations may explain"
    return ""
