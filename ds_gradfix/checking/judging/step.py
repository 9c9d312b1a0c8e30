"""The judgement of one step."""

from __future__ import annotations

import dataclasses
import math
from typing import Iterable, Iterator, Sequence

import torch

from ..checkers import Checkers
from ..ledger import MOST_AUDITED, Ledger
from ..ledger.produced import SQUARES, SUM
from ..ledger.samples import floats
from ..options import ACCEPTABLE, CheckOptions
from ..report import GRADIENT, Depth, LossWeight, Mismatch, Report
from . import boundaries, causes, gradients
from .catalogue import Catalogue, flags, numbers
from .counterparts import Counterparts
from .evidence import Evidence, Rules, Weights, exchange, exchange_weights
from .loss import LossJudge
from .weights import WeightJudge

NOTHING_ARRIVED = "backward produced no gradient that the check could see"
_NOT_FINITE = "backward produced gradients that are not finite"
_NO_AUDIT = f"parameters that get no gradient, since a rank has over {MOST_AUDITED:,}; ds_gradfix.audit finds them"
_MOST_FINDINGS = 100_000  # a wrong job may be checked for weeks
_FAR_FROM_OVERFLOW = torch.finfo(torch.float16).max / 32


@dataclasses.dataclass
class Judgement:
    number: int
    skipped: bool = False  # by the framework, as after an overflow
    doubt: str = ""  # why the step could not be judged
    findings: list[Mismatch] = dataclasses.field(default_factory=list)
    worst_error: float = 0.0
    loss_weights: list[LossWeight] = dataclasses.field(default_factory=list)
    gaps: list[str] = dataclasses.field(default_factory=list)
    tolerance: float = 0.0
    allowed_error: float = 0.0  # of the parameter that has the worst one
    factor_tolerance: float = 0.0
    audit_is_clear: bool = False
    is_final: bool = False  # the doubt holds for later steps too
    is_gross: bool = False  # most parameters are far off
    is_touched: bool = False  # the script has changed gradients
    tokens_weigh_alike: bool = False
    loss_is_judged: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    depth: Depth | None = None

    @property
    def counts(self) -> bool:
        return not self.skipped and not self.doubt

    def add(self, findings: Iterable[Mismatch]) -> None:
        """Keeps only the first finding for each name and stage, since the shards of a parameter share both."""
        by_name = {_place_of(each): each for each in reversed([*self.findings, *findings])}
        self.findings = list(by_name.values())[::-1]
        self.worst_error = max([self.worst_error, *(each.error for each in self.findings)])


def _place_of(finding: Mismatch) -> tuple[object, ...]:
    return finding.parameter, finding.stage, finding.of in ACCEPTABLE and finding.of


class Judge:
    """All ranks that check must make the same calls."""

    def __init__(self, ledger: Ledger, checkers: Checkers, options: CheckOptions) -> None:
        ledger.doubts.raise_any_failure()
        self._ledger, self._checkers, self._accepted = ledger, checkers, options.accept
        self._loss = LossJudge(ledger, checkers, steps_to_confirm=min(options.steps, 2))
        own = floats([ledger.layout.steps_in_parts, not ledger.is_audited], ledger.layout.device)
        self.steps_in_parts, self._lacks_audit = map(bool, checkers.reduce(maxima=[own])[0])  # on any rank
        self.catalogue = catalogue = Catalogue(ledger, checkers)
        self._counterparts = Counterparts(catalogue)
        self._weights = WeightJudge(catalogue, self._counterparts)
        self._frozen_at_start = flags(entry.frozen_at_start for entry in catalogue.entries)
        self._elements = numbers(entry.identity.numel * (not entry.frozen_at_start) for entry in catalogue.entries)
        # For each entry, over the judged steps:
        self._held, self._arrived, self._seen = torch.zeros(3, len(catalogue.entries), dtype=torch.bool, device="cpu")

    @property
    def compares_copies(self) -> bool:
        return bool(self._counterparts.are_copies.any())

    def judge(self, weights: torch.Tensor, rules: Rules, is_preview: bool = False) -> Judgement:
        """`weights` are the rows of `read_weights` from before the update and, if it has been made, after it.

        A preview judges only the gradients that have been read so far, and serves only to stop a job in time.
        """
        ledger, judgement = self._ledger, Judgement(rules.number)
        faults: list[boundaries.Fault] = []
        if ledger.relay is not None:
            faults, scale, all_seen = boundaries.judge(ledger.relay, self._checkers)
            ledger.produced.scale = 1.0 if scale is None else scale
            judgement.gaps += [] if all_seen else ["what crosses between the pipeline's stages"]
        evidence = exchange(ledger, weights, rules, self.catalogue, self._checkers, is_preview)
        if not evidence.stepped:
            return self._skipped(evidence, rules)
        if evidence.doubted:
            return Judgement(rules.number, doubt=self._checkers.pool(ledger.doubts.reasons[:1])[0].value)
        if names := [entry.name for entry in self.catalogue.where(self._written_past_autograd(evidence))]:
            return Judgement(rules.number, doubt=causes.past_autograd(names), is_final=True)
        judgement.loss_weights, judgement.audit_is_clear = evidence.loss_weights, evidence.audit_is_clear
        judgement.tolerance = gradients.tolerance(evidence, self._checkers.size)
        held = self.catalogue.total(evidence.used.held) > 0
        overflowed = self.catalogue.total(~evidence.page[SUM].isfinite() & evidence.used.held) > 0
        judgement.add(self._behind(faults, held & (evidence.arrived | ~self._frozen_at_start), rules.number))
        if overflowed.any() and rules.skips_overflow:
            judgement.add(self._findings(overflowed, rules.number, math.inf, math.inf, causes.UNSKIPPED))
        elif evidence.arrived.any() and not overflowed.any():
            self._compare(judgement, evidence, rules, held, is_preview)
        elif not judgement.findings:
            judgement.doubt = _NOT_FINITE if overflowed.any() else NOTHING_ARRIVED
            return judgement
        judgement.is_touched = evidence.touched or bool(evidence.edited.any())
        judgement.is_gross = not overflowed.any() and self._is_gross(judgement, held, evidence.arrived)
        if is_preview:
            return judgement
        if not overflowed.any():
            self._judge_loss(judgement, rules)
            self._judge_deeply(judgement)
        if judgement.tolerance > gradients.GROSS and not judgement.findings:
            too_wide = causes.too_wide(judgement.tolerance, judgement.factor_tolerance)
            return Judgement(rules.number, doubt=too_wide, is_final=True)
        if evidence.updated is not None:
            self._judge_update(judgement, evidence.updated)
        self._held |= held
        self._arrived |= evidence.arrived
        return judgement

    def _written_past_autograd(self, evidence: Evidence) -> torch.Tensor:
        """A gradient that autograd did not deliver may also be a stale one, if an earlier step had any."""
        is_written = evidence.bypassed | (evidence.holds_gradient & ~self._arrived)
        is_used = self.catalogue.norm(evidence.used.high) > 0
        return is_written & is_used & ~evidence.arrived & ~evidence.edited & ~self._counterparts.are_copies

    def _is_gross(self, judgement: Judgement, held: torch.Tensor, arrived: torch.Tensor) -> bool:
        limit = max(gradients.GROSS, 2 * judgement.tolerance)
        far_off = {
            (each.parameter, each.stage) for each in judgement.findings if each.of == GRADIENT and each.error > limit
        }
        compared = self._names(held & arrived)
        covers_most = self._elements[held].sum() > self._elements.sum() / 2
        return bool(covers_most) and len(far_off.intersection(compared)) > len(compared) / 2

    def _judge_loss(self, judgement: Judgement, rules: Rules) -> None:
        findings, judgement.tokens_weigh_alike, has_other_terms, judgement.notes = self._loss.judge(rules)
        judgement.loss_is_judged = judgement.tokens_weigh_alike and not has_other_terms
        self._add_unless_accepted(judgement, findings)

    def _judge_deeply(self, judgement: Judgement) -> None:
        if (trace := self._ledger.trace) is not None:
            from .deep import DeepJudge

            judge = DeepJudge(self._ledger, self._checkers, self.catalogue, trace.sharing, judgement.number)
            judgement.depth, findings, notes, gaps = judge.judge(trace)
            judgement.notes += notes
            judgement.gaps += gaps
            self._add_unless_accepted(judgement, findings)

    def _add_unless_accepted(self, judgement: Judgement, findings: Sequence[Mismatch]) -> None:
        judgement.add(each for each in findings if each.of not in self._accepted)
        judgement.notes += [f"accepted: {each.of}" for each in findings if each.of in self._accepted]

    def _skipped(self, evidence: Evidence, rules: Rules) -> Judgement:
        """Samples cannot rule out an overflow, so a skip is a fault only if a batch that was cleared overflowed."""
        scaled = evidence.page[SQUARES].sqrt() * rules.loss_scale * self._ledger.layout.replicas
        if evidence.doubted or not (evidence.dropped_overflow and scaled.any() and (scaled < _FAR_FROM_OVERFLOW).all()):
            return Judgement(rules.number, skipped=True)
        judgement = Judgement(rules.number, tolerance=gradients.tolerance(evidence, self._checkers.size))
        lost = self.catalogue.total(scaled) > 0
        judgement.add(self._findings(lost, rules.number, 0.0, 1.0, causes.SKIPPED_FOR_DROPPED))
        return judgement

    def add_update(self, judgement: Judgement, weights: torch.Tensor) -> None:
        """Add the findings on the updated `weights` to a judgement that was made before the update."""
        self._judge_update(judgement, exchange_weights(weights, self.catalogue, self._checkers))

    def _judge_update(self, judgement: Judgement, weights: Weights) -> None:
        self._counterparts.learn_from(weights)
        judgement.add(self._weights.findings(weights, judgement.number, judgement.tolerance, after_update=True))

    def enter(self, judgement: Judgement, report: Report) -> None:
        """Add the judgement of a step that counts to the report."""
        report.loss_is_judged = judgement.loss_is_judged and (report.loss_is_judged or not report.steps)
        report.tokens_weigh_alike = judgement.tokens_weigh_alike and (report.tokens_weigh_alike or not report.steps)
        report.steps.append(judgement.number)
        report.tolerance = max(report.tolerance, judgement.tolerance, judgement.allowed_error)
        report.factor_tolerance = max(report.factor_tolerance, judgement.factor_tolerance)
        report.notes += [note for note in judgement.notes if note not in report.notes]
        if len(report.findings) < _MOST_FINDINGS:
            report.findings += judgement.findings
        report.worst_error = max(report.worst_error, judgement.worst_error)
        report.loss_weights = judgement.loss_weights
        report.depth = judgement.depth or report.depth
        for gap in judgement.gaps + [_NO_AUDIT] * self._lacks_audit:
            report.note(gap)
        report.parameters = self._names(self._held & (self._arrived | ~self._frozen_at_start))
        report.outside_optimizer = self._names(self._arrived & ~self._held)
        seen = set(self._names(self._seen))
        report.unsampled = [key for key in self._names(self._arrived & self._held) if key not in seen]

    def _names(self, which: torch.Tensor) -> list[tuple[str, int | None]]:
        return list(dict.fromkeys((entry.name, entry.stage) for entry in self.catalogue.where(which)))

    def _compare(
        self, judgement: Judgement, evidence: Evidence, rules: Rules, held: torch.Tensor, is_preview: bool
    ) -> None:
        self._counterparts.learn_from(evidence.weights, evidence.used.high)
        norm = float((evidence.squares / self._counterparts.copies).sum().sqrt())
        norm = min(rules.clip, evidence.claimed_norm) if is_preview else norm
        page = self._counterparts.wanted(evidence)
        compared = gradients.compare(self.catalogue, evidence, page, norm, rules.clip, judgement.tolerance)
        judgement.add(self._explained(compared, evidence, rules))
        judgement.allowed_error = float((compared.allowed * (compared.error > 0))[compared.error.argmax()])
        judgement.factor_tolerance = compared.factor_tolerance
        if self._ledger.layout.drops_frozen and not is_preview:
            thawed = evidence.arrived & self._frozen_at_start & ~held
            judgement.add(self._findings(thawed, rules.number, 0.0, 1.0, causes.THAWED))
        judgement.add(self._weights.findings(evidence.weights, rules.number, judgement.tolerance, after_update=False))
        judgement.worst_error = max(judgement.worst_error, float(compared.error.max()))
        self._seen |= compared.seen
        if compared.kept_optional:
            judgement.gaps.append(
                "the script's clearing between micro-batches, which ZeRO ignores and PyTorch does not"
            )

    def _explained(self, compared: gradients.GradientGaps, evidence: Evidence, rules: Rules) -> Iterator[Mismatch]:
        wrong = compared.wrong.nonzero().flatten().tolist()
        if not wrong:
            return
        used = evidence.used.high
        unsummed = self._counterparts.deviation(used) > 0.01 * self.catalogue.norm(used)
        signs = {
            causes.EDITED: evidence.edited,
            causes.MISWEIGHTED: compared.misweighted,
            causes.UNEVEN: compared.uneven,
            causes.COPIES_UNSUMMED: unsummed,
        }
        for number in wrong:
            entry = self.catalogue.entries[number]
            ratio, error = float(compared.ratio[number]), float(compared.error[number])
            cause = next((cause for cause, sign in signs.items() if sign[number]), "")
            cause = cause or causes.of_shape(ratio, error, rules, self._ledger.layout.replicas, compared.clipped)
            yield Mismatch(entry.name, rules.number, ratio, error, cause, entry.stage)

    def _behind(self, faults: list[boundaries.Fault], trained: torch.Tensor, step: int) -> Iterator[Mismatch]:
        """A wrong gradient spoils the stages before its boundary, and wrong activations spoil all."""
        for entry in self.catalogue.where(trained):
            if met := [fault for fault in faults if fault.of_activations or fault.boundary >= (entry.stage or 0)]:
                worst, ratio = max(met, key=lambda fault: fault.error), math.prod(fault.ratio for fault in met)
                error = abs(ratio - 1) if all(fault.is_a_factor for fault in met) else worst.error
                yield Mismatch(entry.name, step, ratio, error, worst.cause, entry.stage)

    def _findings(self, which: torch.Tensor, step: int, ratio: float, error: float, cause: str) -> Iterator[Mismatch]:
        return (Mismatch(entry.name, step, ratio, error, cause, entry.stage) for entry in self.catalogue.where(which))
