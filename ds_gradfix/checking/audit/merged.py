"""The audit as a part of the check: silent on each rank, and merged over all."""

from __future__ import annotations

from typing import Any, Collection

from ...views.layout import Identity, Layout
from ..checkers import Checkers
from ..judging import causes
from ..judging.catalogue import Catalogue, Listing
from ..ledger import Ledger
from ..ledger.samples import floats
from ..report import Mismatch, Report
from .findings import NO_GRADIENT, NON_FINITE, Finding
from .frameworks import roots_of
from .watch import Audit

MOST_STEPS = 3


def _lost(entry: Listing, step: int) -> Mismatch:
    return Mismatch(entry.name, step, 0, 1, causes.IN_CHECKPOINT, entry.stage)


def _on_all_holders(
    own: Collection[Identity], layout: Layout, catalogue: Catalogue, checkers: Checkers
) -> list[Listing]:
    """The entries that every rank which holds them has listed."""
    listed = set(own)
    marks = floats([[each.identity in listed for each in layout.parameters]], layout.device)
    counts = checkers.reduce([catalogue.totals_to_add(marks)])[0][0].tolist()
    return [entry for entry, count in zip(catalogue.entries, counts) if count >= catalogue.holders[entry.identity]]


def _is_idle_copy(entry: Listing, untrained: Collection[Identity], catalogue: Catalogue) -> bool:
    """A pipeline's tied layer is built whole on each of its stages, some of which use only its tied weight."""
    if "tied_modules." not in entry.name:
        return False
    return any(other.name == entry.name and other.identity not in untrained for other in catalogue.entries)


class MergedAudit:
    def __init__(self, model: Any, steps: int, ledger: Ledger) -> None:
        self.steps = min(steps, MOST_STEPS)
        self._audit = Audit(model, roots_of(model) if ledger.is_audited else {}, self.steps, ledger.doubts)

    def abandon(self) -> None:
        self._audit.detach()

    def finish_if_all_train(self) -> bool:
        """End the audit once every parameter has had a nonzero gradient. Returns whether all have, with no finding.

        Further steps could only show a gradient that is not finite, which the ledger sees too.
        """
        return self._audit.has_seen_all_train() and not self._audit.finish()

    def lost(self, step: int, layout: Layout, catalogue: Catalogue, checkers: Checkers) -> list[Mismatch]:
        """For a step without any gradient: the parameters that a checkpoint cuts off, on all ranks that hold them."""
        trainable = (each for each in layout.parameters if each.parameter.requires_grad)
        own = [each.identity for each in trainable if self._audit.is_lost_in_checkpoint(each.name)]
        return [_lost(each, step) for each in _on_all_holders(own, layout, catalogue, checkers)]

    def merge_into(self, report: Report, layout: Layout, catalogue: Catalogue, checkers: Checkers) -> None:
        """A parameter is untrained only if it is so on every rank that holds it."""
        identities = {each.name: each.identity for each in layout.parameters}
        own = {identities[each.parameter]: each for each in self._audit.finish() if each.parameter in identities}
        untrained = {entry.identity for entry in _on_all_holders(own, layout, catalogue, checkers)}
        told = [  # without the rank, so that replicas which agree send one list between them
            (identity, finding._replace(rank=0), self._audit.is_lost_in_checkpoint(finding.parameter))
            for identity, finding in own.items()
            if identity in untrained or finding.problem == NON_FINITE
        ]
        found: dict[Identity, tuple[Finding, bool]] = {}
        for findings, _, rank in checkers.pool([told]):
            for identity, finding, is_lost in findings:
                if identity not in found or finding.problem == NON_FINITE != found[identity][0].problem:
                    found[identity] = finding._replace(rank=rank), is_lost
        said, known = set(), set(report.findings)
        for entry in (each for each in catalogue.entries if each.identity in found):
            finding, is_lost = found[entry.identity]
            is_idle = finding.problem != NON_FINITE and _is_idle_copy(entry, untrained, catalogue)
            if not is_idle and (entry.name, entry.stage) not in said:
                said.add((entry.name, entry.stage))
                if not (is_lost and finding.problem == NO_GRADIENT):
                    report.audit_findings.append(finding)
                elif (lost := _lost(entry, report.steps[-1])) not in known:
                    report.findings.append(lost)
