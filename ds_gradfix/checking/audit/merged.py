"""The audit as a part of the check: silent on each rank, and merged over all."""

from __future__ import annotations

import collections
import itertools
from typing import Any

from ...views.layout import Identity, Layout
from ..checkers import Checkers
from ..judging import causes
from ..judging.catalogue import Catalogue, Listing
from ..report import Mismatch, Report
from .findings import NO_GRADIENT, NON_FINITE, Finding
from .frameworks import roots_of
from .watch import Audit

MOST_STEPS = 3


def _lost(entry: Listing, step: int) -> Mismatch:
    return Mismatch(entry.name, step, 0, 1, causes.IN_CHECKPOINT, entry.stage)


class MergedAudit:
    def __init__(self, model: Any, steps: int) -> None:
        self.steps = min(steps, MOST_STEPS)
        self._audit = Audit(model, roots_of(model), self.steps, in_check=True)

    def finish(self) -> None:
        self._audit.finish()

    def finish_if_all_train(self) -> bool:
        """End the audit once every parameter has had a nonzero gradient. Returns whether all have, with no finding.

        Further steps could only show a gradient that is not finite, which the ledger sees too.
        """
        return self._audit.has_seen_all_train() and not self._audit.finish()

    def lost(self, step: int, layout: Layout, catalogue: Catalogue, checkers: Checkers) -> list[Mismatch]:
        """For a step without any gradient: the parameters that a checkpoint cuts off, on all ranks that hold them."""
        trainable = (each for each in layout.parameters if each.parameter.requires_grad)
        own = [each.identity for each in trainable if self._audit.is_lost_in_checkpoint(each.name)]
        ranks = collections.Counter(itertools.chain(*checkers.gather(own)))
        return [
            _lost(each, step) for each in catalogue.entries if ranks[each.identity] >= catalogue.holders[each.identity]
        ]

    def merge_into(self, report: Report, layout: Layout, catalogue: Catalogue, checkers: Checkers) -> None:
        """A parameter is untrained only if it is so on every rank that holds it."""
        identities = {each.name: each.identity for each in layout.parameters}
        own = [
            (identities[finding.parameter], finding, self._audit.is_lost_in_checkpoint(finding.parameter))
            for finding in self._audit.finish()
            if finding.parameter in identities
        ]
        by_identity: dict[Identity, list[tuple[Finding, bool]]] = collections.defaultdict(list)
        for of_rank in checkers.gather(own):
            for identity, finding, is_lost in of_rank:
                by_identity[identity].append((finding, is_lost))
        said, known = set(), set(report.findings)
        for entry in catalogue.entries:
            found = by_identity.get(entry.identity, [])
            broken = [pair for pair in found if pair[0].problem == NON_FINITE]
            if (broken or len(found) >= catalogue.holders[entry.identity]) and (entry.name, entry.stage) not in said:
                said.add((entry.name, entry.stage))
                finding, is_lost = (broken or found)[0]
                if not (is_lost and finding.problem == NO_GRADIENT):
                    report.audit_findings.append(finding)
                elif (lost := _lost(entry, report.steps[-1])) not in known:
                    report.findings.append(lost)
