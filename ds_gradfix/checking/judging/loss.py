"""Judge the loss and the loop by the marks of known faults. Any other weights may be meant."""

from __future__ import annotations

import itertools
import math
from typing import Iterator, NamedTuple

import torch

from ..checkers import Checkers
from ..ledger import MOST_LOSS_WEIGHTS, Ledger
from ..ledger.samples import floats
from ..loss.terms import PassWeights
from ..options import LOOP_COUNT, LOSS_FACTOR, MEAN_OF_MEANS, RECOMPUTATION
from ..report import LOSS, Mismatch
from .evidence import Rules

SAME_SAMPLES = "all replicas got the same samples in the first micro-batch: is there a distributed sampler?"
_ALIKE = 0.02  # well above the rounding of a weight in bf16
_RECOMPUTED_ALIKE = 0.05  # above rounding and unordered sums, and far below another dropout mask
_NONE = -math.inf  # in a maximum over the ranks


class LossJudgement(NamedTuple):
    findings: list[Mismatch]
    weighs_tokens_alike: bool  # each by one over their number in the step, as in one process with the whole batch
    has_other_terms: bool
    notes: list[str]


class _Span(NamedTuple):
    """Over all ranks."""

    low: float
    high: float

    @property
    def is_flat(self) -> bool:
        return 0 < self.low <= self.high <= self.low * (1 + _ALIKE)

    def is_at(self, value: float) -> bool:
        return _is_near(self.low, value) and _is_near(self.high, value)


class _Seen(NamedTuple):
    weight: _Span  # of one token
    unevenness: _Span  # within one pass: its greatest weight over its least
    share: _Span  # of all tokens of a pass
    rank_unevenness: _Span
    rank_share: _Span
    tokens: _Span  # in one pass
    terms: _Span  # cross-entropies in one pass
    is_plain: _Span
    has_other_terms: _Span
    passes: _Span
    divisor: _Span  # 1 if the script does not divide
    repeats: _Span
    recomputed: _Span
    batch: _Span
    batch_order: _Span


def _is_near(value: float, wanted: float) -> bool:
    return abs(value / wanted - 1) <= _ALIKE


def _span(values: torch.Tensor) -> torch.Tensor:
    """So that a maximum over the ranks gives both ends. NaN stands for no value."""
    both = torch.stack([-values, values]).masked_fill(values.isnan(), _NONE)
    return torch.cat([both, both.new_full((2, 1), _NONE)], 1).amax(1)


class LossEvidence:
    """This rank's part, as `sums` and `maxima` over the ranks. Its size is fixed."""

    def __init__(self, ledger: Ledger) -> None:
        device, passes = ledger.layout.device, ledger.passes
        unseen = floats([0, 0, math.nan, math.nan], device)
        rows = [unseen if each.tokens is None else each.tokens.to(device) for each in passes]
        share, count, least, greatest = torch.stack(rows).T if rows else unseen[:0].expand(4, 0)
        share, least, greatest = (each * ledger.token_factor for each in (share, least, greatest))
        is_empty = count == 0
        least, greatest = (each.masked_fill(is_empty, math.nan) for each in (least, greatest))
        own_weights = _span(torch.cat([least, greatest]))
        batch = ledger.inputs.batch_fingerprint()
        self.gaps = ledger.inputs.gaps()
        spans = [
            torch.cat([least, greatest]),
            (greatest / least).masked_fill(least < 0, math.inf),
            share.masked_fill(is_empty, math.nan),
            (own_weights[1:] / -own_weights[:1]),
            share.sum(0, keepdim=True) if passes else share,
            count,
            floats([0 if each.tokens is None else each.terms for each in passes], device),
            floats([each.is_plain for each in passes], device),
            floats([each.has_other_terms for each in passes], device),
            floats([len(passes)] * bool(passes), device),
            torch.cat([unseen[:0], *(_divisor_of(each, device) for each in passes)]),
            floats(ledger.repeats, device),
            self.gaps,
            *((unseen[:0], unseen[:0]) if batch is None else batch[:, None]),
        ]
        by_turn = share.new_zeros(MOST_LOSS_WEIGHTS)
        by_turn[: len(share)] = share[:MOST_LOSS_WEIGHTS]
        turn_bounds = share.new_full((2, MOST_LOSS_WEIGHTS), _NONE)
        turn_bounds[:, : len(share)] = torch.stack([-least, greatest])[:, :MOST_LOSS_WEIGHTS].nan_to_num(_NONE)
        self.sums = [torch.cat([share.sum(0, keepdim=True), floats([bool(passes)], device)]), by_turn]
        self.maxima = [torch.stack(list(map(_span, spans))), turn_bounds]


def _divisor_of(weights: PassWeights, device: torch.device) -> torch.Tensor:
    return floats([1], device) if weights.divisor is None else weights.divisor.to(device)[None]


class LossJudge:
    def __init__(self, ledger: Ledger, checkers: Checkers, steps_to_confirm: int) -> None:
        self._ledger, self._checkers, self._steps_to_confirm = ledger, checkers, steps_to_confirm
        self._steps = self._steps_counted_twice = 0

    def judge(self, rules: Rules) -> LossJudgement:
        own = LossEvidence(self._ledger)
        totals, by_turn, spans, turn_bounds = self._checkers.reduce(own.sums, own.maxima)
        seen = _Seen(*(_Span(-negated_low, high) for negated_low, high in spans.tolist()))
        step, accumulation, replicas = rules.number, rules.accumulation, self._ledger.layout.data_ranks
        is_even = seen.terms.low > 0 and seen.unevenness.high <= 1 + _ALIKE and seen.weight.low > 0
        # Ranks that hold the same samples count once: tensor-parallel ones have equal totals.
        total = float(totals[0] / totals[1]) if is_even and seen.passes.is_at(accumulation) else math.nan
        total = total if rules.averages_loss else math.nan
        findings = [*self._counted_twice(seen, rules), *self._recomputed(seen, own.gaps, step)]
        if is_even and not seen.weight.is_flat and (unit := _averaged_apart(seen, by_turn, turn_bounds)):
            ratio = seen.weight.high / seen.weight.low
            cause = f"each {unit} takes a mean of its own, so one token weighs {ratio:.3g} times another"
            findings.append(Mismatch(LOSS, step, ratio, ratio - 1, f"{cause}. {rules.token_mean}", of=MEAN_OF_MEANS))
        if rules.averages_loss and (fault := _wrong_factor(seen, total, replicas, accumulation)):
            findings.append(Mismatch(LOSS, step, fault[0], abs(fault[0] - 1), fault[1], of=LOSS_FACTOR))
        is_same = replicas > 1 and all(span.low == span.high for span in (seen.batch, seen.batch_order))
        is_a_mean, has_other_terms = seen.weight.is_flat and _is_near(total, 1), seen.has_other_terms.high > 0
        return LossJudgement(findings, is_a_mean, has_other_terms or rules.adds_losses, [SAME_SAMPLES] * is_same)

    def _counted_twice(self, seen: _Seen, rules: Rules) -> Iterator[Mismatch]:
        """Two passes in a micro-batch are common enough, so one step alone does not decide that case."""
        count = rules.accumulation
        self._steps += 1
        self._steps_counted_twice += count > 1 and seen.repeats == (count, count)
        if self._steps_counted_twice == self._steps and (count > 2 or self._steps >= self._steps_to_confirm):
            cause = (
                f"the loop calls step() after every {count} passes, and the engine updates after every {count} calls: "
                f"an update sums {count * count} micro-batches and is {count} times too large. Call step() after each"
            )
            yield Mismatch(LOSS, rules.number, count, count - 1, cause, of=LOOP_COUNT)

    def _recomputed(self, seen: _Seen, gaps: torch.Tensor, step: int) -> Iterator[Mismatch]:
        if seen.recomputed.high > _RECOMPUTED_ALIKE:
            own = itertools.compress(self._ledger.inputs.recomputed, (gaps > _RECOMPUTED_ALIKE).tolist())
            name, gap = self._checkers.pool(list(own)[:1])[0].value, seen.recomputed.high
            cause = (
                f"a checkpoint ran {name} again on other values, off by up to {gap:.0%}. "
                "Let it keep the random state (preserve_rng_state), and keep caches and counters out of it"
            )
            yield Mismatch(name, step, math.inf, gap, cause, of=RECOMPUTATION)


def _averaged_apart(seen: _Seen, by_turn: torch.Tensor, turn_bounds: torch.Tensor) -> str:
    """The part of a step that gets an equal share however many tokens it has, if there is one."""
    if seen.share.is_flat:
        return "micro-batch"
    if seen.rank_share.is_flat and seen.rank_unevenness.high <= 1 + _ALIKE:
        return "rank"
    turns = [(share, _Span(-low, high)) for share, low, high in zip(by_turn.tolist(), *turn_bounds.tolist()) if share]
    shares = [share for share, _ in turns]
    is_by_turn = len(turns) > 1 and _Span(min(shares), max(shares)).is_flat and all(span.is_flat for _, span in turns)
    return "round of micro-batches" if is_by_turn else ""


def _wrong_factor(seen: _Seen, total: float, replicas: int, accumulation: int) -> tuple[float, str] | None:
    """The factor and its cause. `total` is the weight of all tokens together, or NaN."""
    if _is_near(total, 1):
        return None
    if accumulation > 1 and seen.divisor.is_at(accumulation) and not total > 1:
        cause = f"the script divides the loss by the {accumulation} accumulation steps, and so does the framework"
        return 1 / accumulation, f"{cause}: gradients are {accumulation} times too small. Leave out that division"
    is_a_sum = seen.tokens.is_at(total) or seen.terms.is_at(total)  # of tokens, or of several means
    # A total below one is also what a blend of two losses has, and what a pass without tokens leaves.
    may_be_meant = total < 1 and (seen.has_other_terms.high or not seen.tokens.low)
    if math.isnan(total) or is_a_sum or may_be_meant or not seen.is_plain.low:
        return None
    powers = sorted(itertools.product((0, 1, -1), repeat=2), key=lambda pair: sum(map(abs, pair)))
    matches = [(a, b) for a, b in powers if _is_near(total, replicas**a * accumulation**b)]
    if not matches:
        return None
    remedies = (
        _remedy(a, b, replicas, accumulation) for a, b in matches if abs(a) + abs(b) == sum(map(abs, matches[0]))
    )
    factor = replicas ** matches[0][0] * accumulation ** matches[0][1]
    size = f"{factor:.4g} times too large" if factor > 1 else f"{1 / factor:.4g} times too small"
    return (
        total,
        f"the loss is {size} for a mean over the step's tokens. Unless that is meant, {', or '.join(remedies)}",
    )


def _remedy(rank_power: int, step_power: int, replicas: int, accumulation: int) -> str:
    factors = (
        (rank_power, f"the {replicas} data-parallel ranks"),
        (step_power, f"the {accumulation} accumulation steps"),
    )
    return " and ".join(f"{'divide' if power > 0 else 'multiply'} it by {what}" for power, what in factors if power)
