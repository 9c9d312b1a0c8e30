"""Whether a job with a gross mismatch is certainly wrong, and so stops although nobody asked for that."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..errors import GradfixError, MismatchError, PatchError
from .checkers import Checkers
from .job import Job
from .judging.step import Judgement

_WAY_ON = (
    "The job was stopped at this step, because it is certainly wrong. To go on regardless, set "
    'DS_GRADFIX_CHECK=raise=0, or "check": {"raise": false} under "gradfix" in the DeepSpeed config.'
)


class Standing(NamedTuple):
    """Of the plugin towards one job, on one rank."""

    is_the_users_choice: bool  # the patches are off, or one that this release needs is disabled by name
    is_tested_release: bool
    missing_patches: tuple[str, ...]  # for each that the job may need and lacks: its id and why


class Stop(NamedTuple):
    kind: type[GradfixError]
    explanation: str

    def error(self, report: str) -> GradfixError:
        return self.kind(f"{report}\n{self.explanation}")


def certain_stop(judgement: Judgement, job: Job, standing: Callable[[], Standing], checkers: Checkers) -> Stop | None:
    """All ranks must call it, and get the same answer."""
    if not judgement.is_gross or judgement.is_touched:
        return None
    own = standing()
    is_tested = own.is_tested_release and not job.runs_foreign_code()
    facts = [each.value for each in checkers.pool([(own, is_tested, job.lets_script_at_gradients())])]
    if any(each.is_the_users_choice or is_touched for each, _, is_touched in facts):
        return None
    if missing := dict.fromkeys(patch for each, _, _ in facts for patch in each.missing_patches):
        return Stop(PatchError, "\n".join([*(f"The job may need {patch}." for patch in list(missing)[:3]), _WAY_ON]))
    return Stop(MismatchError, _WAY_ON) if all(is_tested for _, is_tested, _ in facts) else None
