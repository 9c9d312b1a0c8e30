"""The audit as a part of the check: silent on each rank, and merged over all."""

from __future__ import annotations

import collections
from typing import Any

from ...views.layout import Identity, Layout
from ..judging import causes
from ..judging.catalogue import Catalogue
from ..report import Finding, Report
from ..team import Team
from .findings import NO_GRADIENT, NON_FINITE
from .findings import Finding as AuditFinding
from .frameworks import roots_of
from .watch import Audit

MOST_STEPS = 3


class MergedAudit:
    def __init__(self, model: Any, steps: int) -> None:
        self.steps = min(steps, MOST_STEPS)
        self._audit = Audit(model, roots_of(model), self.steps, in_check=True)

    def finish(self) -> None:
        self._audit.finish()

    def finish_if_all_train(self) -> bool:
        """Further steps could only show a gradient that is not finite, which the ledger sees too.

        Returns whether the audit has ended with nothing to say.
        """
        return self._audit.has_seen_all_train() and not self._audit.finish()

    def merge_into(self, report: Report, layout: Layout, catalogue: Catalogue, team: Team) -> None:
        """A parameter is untrained only if it is so on every rank that holds it."""
        identities = {each.name: each.identity for each in layout.parameters}
        own = [
            (identities[finding.parameter], finding, self._audit.is_lost_in_checkpoint(finding.parameter))
            for finding in self._audit.finish()
            if finding.parameter in identities
        ]
        by_identity: dict[Identity, list[tuple[AuditFinding, bool]]] = collections.defaultdict(list)
        for of_rank in team.gather(own):
            for identity, finding, is_lost in of_rank:
                by_identity[identity].append((finding, is_lost))
        said = set()
        for entry in catalogue.entries:
            found = by_identity.get(entry.identity, [])
            broken = [pair for pair in found if pair[0].problem == NON_FINITE]
            if (broken or len(found) >= catalogue.holders[entry.identity]) and (entry.name, entry.stage) not in said:
                said.add((entry.name, entry.stage))
                finding, is_lost = (broken or found)[0]
                if is_lost and finding.problem == NO_GRADIENT:
                    report.findings.append(
                        Finding(entry.name, report.steps[-1], 0, 1, causes.IN_CHECKPOINT, entry.stage)
                    )
                else:
                    report.audit_findings.append(finding)
