"""The judgement of one step."""

from __future__ import annotations

import dataclasses
import math
from typing import Iterable, Iterator

import torch

from ..checkers import Checkers
from ..ledger import Ledger
from ..ledger.produced import SQUARES, SUM
from ..report import LossWeight, Mismatch, Report
from . import boundaries, causes, gradients
from .catalogue import Catalogue, flags
from .counterparts import Counterparts
from .evidence import Evidence, Rules, Weights, exchange, exchange_weights
from .weights import WeightJudge

NOTHING_ARRIVED = "backward produced no gradient that the check could see"
_NOT_FINITE = "backward produced gradients that are not finite"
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
    audit_is_clear: bool = False

    @property
    def counts(self) -> bool:
        return not self.skipped and not self.doubt

    def add(self, findings: Iterable[Mismatch]) -> None:
        """Keeps only the first finding for each name and stage, since the shards of a parameter share both."""
        by_name = {(each.parameter, each.stage): each for each in reversed([*self.findings, *findings])}
        self.findings = list(by_name.values())[::-1]
        self.worst_error = max([self.worst_error, *(each.error for each in self.findings)])


class Judge:
    """All ranks that check must make the same calls."""

    def __init__(self, ledger: Ledger, checkers: Checkers) -> None:
        self._ledger, self._checkers = ledger, checkers
        self.catalogue = catalogue = Catalogue(ledger, checkers)
        self._counterparts = Counterparts(catalogue)
        self._weights = WeightJudge(catalogue, self._counterparts)
        self._frozen_at_start = flags(entry.frozen_at_start for entry in catalogue.entries)
        # For each entry, over the judged steps:
        self._held, self._arrived, self._seen = torch.zeros(3, len(catalogue.entries), dtype=torch.bool, device="cpu")

    @property
    def compares_copies(self) -> bool:
        return bool(self._counterparts.are_copies.any())

    def judge(self, weights: torch.Tensor, rules: Rules) -> Judgement:
        """`weights` are the rows of `read_weights` from before the update and, if it has been made, after it."""
        ledger, judgement = self._ledger, Judgement(rules.number)
        faults: list[boundaries.Fault] = []
        if ledger.relay is not None:
            faults, scale, all_seen = boundaries.judge(ledger.relay, self._checkers)
            ledger.produced.rescale(1.0 if scale is None else scale)
            judgement.gaps += [] if all_seen else ["what crosses between the pipeline's stages"]
        evidence = exchange(ledger, weights, rules, self.catalogue, self._checkers)
        if not evidence.stepped:
            return self._skipped(evidence, rules)
        if evidence.doubted:
            doubt = next(each for of_rank in self._checkers.gather(ledger.doubts.reasons) for each in of_rank)
            return Judgement(rules.number, doubt=doubt)
        judgement.loss_weights, judgement.audit_is_clear = evidence.loss_weights, evidence.audit_is_clear
        judgement.tolerance = gradients.tolerance(evidence, self._checkers.size)
        held = self.catalogue.total(evidence.used.held) > 0
        overflowed = self.catalogue.total(~evidence.page[SUM].isfinite() & evidence.used.held) > 0
        judgement.add(self._behind(faults, held & (evidence.arrived | ~self._frozen_at_start), rules.number))
        if overflowed.any() and rules.skips_overflow:
            judgement.add(self._findings(overflowed, rules.number, math.inf, math.inf, causes.UNSKIPPED))
        elif evidence.arrived.any() and not overflowed.any():
            self._compare(judgement, evidence, rules, held)
        elif not judgement.findings:
            judgement.doubt = _NOT_FINITE if overflowed.any() else NOTHING_ARRIVED
            return judgement
        if evidence.updated is not None:
            self._judge_update(judgement, evidence.updated)
        self._held |= held
        self._arrived |= evidence.arrived
        return judgement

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
        report.steps.append(judgement.number)
        if len(report.findings) < _MOST_FINDINGS:
            report.findings += judgement.findings
        report.worst_error = max(report.worst_error, judgement.worst_error)
        report.loss_weights = judgement.loss_weights
        for gap in judgement.gaps:
            report.note(gap)
        report.parameters = self._names(self._held & (self._arrived | ~self._frozen_at_start))
        report.outside_optimizer = self._names(self._arrived & ~self._held)
        seen = set(self._names(self._seen))
        report.unsampled = [key for key in self._names(self._arrived & self._held) if key not in seen]

    def _names(self, which: torch.Tensor) -> list[tuple[str, int | None]]:
        return list(dict.fromkeys((entry.name, entry.stage) for entry in self.catalogue.where(which)))

    def _compare(self, judgement: Judgement, evidence: Evidence, rules: Rules, held: torch.Tensor) -> None:
        self._counterparts.learn_from(evidence.weights, evidence.used.high)
        norm = float((evidence.squares / self._counterparts.copies).sum().sqrt())
        page = self._counterparts.wanted(evidence)
        compared = gradients.compare(self.catalogue, evidence, page, norm, rules.clip, judgement.tolerance)
        judgement.add(self._explained(compared, evidence, rules))
        if self._ledger.layout.drops_frozen:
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
