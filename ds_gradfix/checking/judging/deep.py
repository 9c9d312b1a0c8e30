"""Judge the deep step: each custom Function by itself, and then the whole backward pass over all ranks."""

from __future__ import annotations

import itertools
import math
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch

from ..audit.findings import listed
from ..checkers import Checkers
from ..deep.books import Books, Role
from ..deep.trace import Trace
from ..job import Sharing
from ..ledger import Ledger
from ..ledger.samples import floats
from ..options import CUSTOM_BACKWARD, SLOPE
from ..report import LOSS, Depth, Mismatch
from . import fluxes
from .catalogue import Catalogue
from .fluxes import Sums

# Of one call, by the coarsest dtype that the step computes in.
TOLERANCES = {torch.bfloat16: 0.015, torch.float16: 0.0025, torch.float32: 0.0001, torch.float64: 0.0001}
_WHOLE = 6  # times as much for the whole pass, in which the roundings of all operations add up
_UNEXPLAINED = 4  # times that again: below that, an error with no suspect may be torch's own rounding
_MOST_GAPS = 8
_NO_GRADIENT = (
    "Use the collective of torch.distributed.nn.functional, whose backward sums over the ranks, "
    "or detach its input if no gradient is meant"
)
_JOINT = (
    "Where the ranks' losses differ, a gather's backward must sum over the ranks before it slices. "
    "Under tensor parallelism, a sum in forward takes none in backward, and a copy takes one"
)


class DeepJudgement(NamedTuple):
    depth: Depth
    findings: Sequence[Mismatch] = ()
    notes: Sequence[str] = ()
    gaps: Sequence[str] = ()


class _Names(NamedTuple):
    """Of all ranks."""

    judged: list[str]
    joint: list[str]
    chosen: list[str]
    collectives: list[str]  # outside any Function, whose results reach a loss
    unfollowed: list[str]
    gaps: list[str]
    fruitless: list[str]


def _own_names(books: Books) -> _Names:
    calls = list(dict.fromkeys(entry.call for entry in books.entries))
    by_role = ([call.name for call in calls if call.role is role] for role in (Role.JUDGED, Role.JOINT, Role.CHOSEN))
    origins = ([each.name for each in books.origins if each.is_followed is wanted] for wanted in (True, False))
    unjudged = [f"the backward of {call.name}: {call.why_unjudged}" for call in calls if call.role is Role.UNJUDGED]
    return _Names(*(sorted(set(names)) for names in (*by_role, *origins, unjudged + books.gaps, books.fruitless)))


def _tolerance(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    least = TOLERANCES[torch.float16 if device.type == "cuda" else torch.float32]  # cuDNN computes fp32 in TF32
    return max([least, *(TOLERANCES.get(dtype.to_real(), math.inf) for dtype in dtypes)])


class _Balance(NamedTuple):
    lost: float
    error: float  # that, as a share of the whole flux
    allowed: float
    ratio: float  # of the gradient to the slope
    is_lost_on_the_way: bool  # as measured at the calls that communicate


def _balance_of(table: torch.Tensor, tolerance: float, sharing: Sharing, may_add_losses: bool) -> _Balance:
    """`table` has a row for each pass, of `fluxes.LOST` and the rest."""
    lost, chosen, loss, own_loss, squares, doubts, joint, joint_squares = table.T
    size, doubt = float(torch.maximum(squares, loss.square()).sum().sqrt()) or math.inf, float(doubts.sum().sqrt())
    tensor_ranks = 1 if sharing.tensor_group is None else sharing.tensor_group.size()
    choices = (
        (0, chosen),  # a change that is meant may also be what makes the gradient right
        (0, loss * (1 / sharing.sequence_ranks - 1)),  # a sequence's ranks may each have the whole loss
        (own_loss * (1 / tensor_ranks - 1), *[0] * may_add_losses),  # the gradient is of those losses' mean, or sum
    )
    readings = [sum(each) for each in itertools.product(*choices)]
    least, least_joint = (min((each + shift for shift in readings), key=torch.norm) for each in (lost, joint))
    allowed = _WHOLE * tolerance + 3 * doubt / size
    joint_allowed = tolerance * max(float(joint_squares.sum().sqrt()), size / 2) + 3 * doubt
    is_lost = bool(least_joint.norm() > joint_allowed and (lost - joint).norm() <= allowed * size)
    ratio = 1 - float(least @ loss / (loss @ loss)) if loss.any() else math.inf
    return _Balance(float(least.norm()), float(least.norm()) / size, allowed, ratio, is_lost)


class DeepJudge:
    """All ranks that check must make the same calls."""

    def __init__(self, ledger: Ledger, checkers: Checkers, catalogue: Catalogue, sharing: Sharing, step: int) -> None:
        self._ledger, self._checkers, self._catalogue = ledger, checkers, catalogue
        self._sharing, self._step = sharing, step

    def judge(self, trace: Trace) -> DeepJudgement:
        books, device = trace.books, self._ledger.layout.device
        measures = fluxes.measures_of(books)
        if failures := self._checkers.pool([trace.failure] * bool(trace.failure)):
            return DeepJudgement(Depth(self._step, reason=failures[0].value))
        pooled = [each.value for each in self._checkers.pool([_own_names(books)])]
        names = _Names(*(sorted(set().union(*lists)) for lists in zip(*pooled)))
        largest = max((abs(value) for measure in measures for value in measure if math.isfinite(value)), default=0.0)
        own = [books.turn, -(books.turn or math.inf), _tolerance(books.dtypes, device), largest]
        turns, negated_fewest, tolerance, largest = self._checkers.reduce(maxima=[floats(own, device)])[0].tolist()
        if not turns or not math.isfinite(tolerance):
            reason = "it computes in fewer than 16 bits" if turns else "it saw no backward pass"
            return DeepJudgement(Depth(self._step, reason=reason))
        turns = int(turns) if turns == -negated_fewest else 1  # or else the ranks' passes cannot be paired
        shares = fluxes.shares_of(books.entries, measures, self._sharing.tensor_group)
        sums = Sums(books.entries, [[value / (largest or 1) for value in each] for each in measures], shares)
        tables = [
            sums.of_passes(turns),
            sums.of_calls(Role.JUDGED, names.judged),
            sums.of_calls(Role.CHOSEN, names.chosen),
            sums.of_joint_calls(names.joint, turns),
        ]
        passes, judged, chosen, joint = self._checkers.reduce([each.to(device, torch.float32) for each in tables])
        findings = list(self._wrong_functions(names.judged, judged, tolerance))
        are_finite = passes.isfinite().all(2).all(0)  # a script may drop the other passes
        if not are_finite.any():
            return DeepJudgement(Depth(self._step, reason="its derivatives are not finite"))
        joint = joint[:, are_finite]
        balances = [_balance_of(each[are_finite], tolerance, self._sharing, not names.fruitless) for each in passes]
        worst = max(balances, key=lambda each: (each.is_lost_on_the_way, each.error / each.allowed))
        error, allowed, reason = worst.error, worst.allowed, ""
        if names.unfollowed:
            error, reason = 0.0, f"the loss depends on work that it did not see ({listed(names.unfollowed)})"
        elif worst.is_lost_on_the_way or error > allowed * (1 if names.joint or names.collectives else _UNEXPLAINED):
            findings.append(self._wrong_slope(names, joint, worst))
        elif error > allowed:
            reason = f"the slope is off by {error:.2g}, which the rounding of torch's own operations may explain"
        depth = self._depth(books, len({*names.judged, *names.joint}.difference(names.collectives)), error, allowed)
        if not depth.covered and not reason:
            reason = f"it covers no parameter ({listed(names.gaps) if names.gaps else 'it saw none get a gradient'})"
        notes = [
            f"{name} changes the gradient, which is taken to be meant"
            for name, row in zip(names.chosen, chosen.tolist())
            if row[fluxes.DEFECTS] > tolerance**2 * row[fluxes.SIZES]
        ]
        return DeepJudgement(depth._replace(reason=reason), findings, notes[:_MOST_GAPS], names.gaps[:_MOST_GAPS])

    def _wrong_functions(self, names: Sequence[str], table: torch.Tensor, tolerance: float) -> Iterator[Mismatch]:
        for name, row in zip(names, table.tolist()):
            defect, size, doubt = (math.sqrt(row[each]) for each in (fluxes.DEFECTS, fluxes.SIZES, fluxes.DOUBTS))
            # The doubt is the size of a random error, which many calls average out.
            if defect > math.hypot(tolerance * size, (1 + 3 / math.sqrt(row[fluxes.CALLS] or 1)) * doubt):
                ratio = row[fluxes.PRODUCTS] / (row[fluxes.RECEIVED] or math.inf)
                how = _how_far(defect / size, ratio, row[fluxes.DEFECTS], row[fluxes.RECEIVED], row[fluxes.CALLS])
                cause = (
                    f"the backward of {name} {how}. Hold it against autograd on its forward: "
                    "it must have every term, and be multiplied by the gradient that it is given"
                )
                yield Mismatch(name, self._step, ratio, defect / size, cause, of=CUSTOM_BACKWARD)

    def _wrong_slope(self, names: _Names, joint: torch.Tensor, balance: _Balance) -> Mismatch:
        """A call that communicates is blamed only once the whole is known to be wrong."""
        blamed = [(float((each[:, 0] - each[:, 1]).norm()), name, each) for name, each in zip(names.joint, joint)]
        defect, place, table = max(blamed, key=lambda each: each[0], default=(0.0, LOSS, joint))
        if place in names.collectives and defect > balance.lost / 4:
            cause = f"{place} carries no gradient. {_NO_GRADIENT}"
        elif defect > balance.lost / 4:
            received, passed, squares = table.T
            own = float(received @ passed / (received @ received))
            how = _how_far(defect / float(squares.sum().sqrt()), own, defect**2, float(received @ received), len(table))
            cause = f"the backward of {place}, which communicates, {how}. {_JOINT}"
        elif names.fruitless:
            place = names.fruitless[0]
            cause = f"the forward of {place} communicates, and returns its input as it was. Does it sum a copy?"
        elif suspects := sorted({*names.joint, *names.collectives}):
            place, cause = LOSS, f"look at what communicates: {', '.join(suspects)}. {_JOINT}"
        else:
            cause = "has a tensor that backward needs been written through .data, or by a kernel?"
        cause = f"the gradient is off the loss's slope by about {_percent(balance.error)}: {cause}"
        return Mismatch(place, self._step, balance.ratio, balance.error, cause, of=SLOPE)

    def _depth(self, books: Books, functions: int, error: float, allowed: float) -> Depth:
        ledger, entries = self._ledger, self._catalogue.entries
        unjudged = {entry.call for entry in books.entries if entry.call.role is Role.UNJUDGED}
        covered = books.reached.difference(*(call.parameters for call in unjudged))
        trained = [index in ledger.produced.arrivals for index in range(len(ledger.samples.parameters))]
        missed = [flag and id(each) not in covered for flag, each in zip(trained, ledger.samples.parameters)]
        device = ledger.layout.device
        own = self._catalogue.totals_to_add(floats([trained, missed], device))
        (are_trained, are_missed), counts = self._checkers.reduce(
            [own, floats([books.operations, len(unjudged)], device)]
        )
        every, left_out = (
            {(entry.name, entry.stage) for entry, flag in zip(entries, flags.tolist()) if flag}
            for flags in (are_trained, are_missed)
        )
        operations, unfollowed = map(int, counts.tolist())
        return Depth(self._step, len(every - left_out), len(every), operations, unfollowed, functions, error, allowed)


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _how_far(error: float, ratio: float, defects: float, received: float, samples: float) -> str:
    """`defects` and `received` are sums of squares. One sample cannot tell a factor from any other error."""
    is_a_factor = samples > 1 and math.isclose(defects, (1 - ratio) ** 2 * received, rel_tol=0.0005)
    return f"gives {ratio:.3g} times the right gradient" if is_a_factor else f"is off by about {_percent(error)}"
