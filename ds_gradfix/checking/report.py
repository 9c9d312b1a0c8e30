"""What a check finds. Imports no framework."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple, Optional, Tuple

from .audit.findings import Finding

MATCH, MISMATCH, NOT_CHECKED = "match", "mismatch", "not checked"
GRADIENT, WEIGHTS = "gradient", "weights"
LOSS = "(the loss)"  # in the place of a parameter's name
BUSY = "another engine's deep check was running"
Key = Tuple[str, Optional[int]]  # a parameter's name and stage


class Mismatch(NamedTuple):
    parameter: str
    step: int  # counted from 1
    ratio: float  # what was found, projected onto what is right, as a multiple of it
    error: float  # the norm of their difference, over the norm of what is right
    cause: str  # the likely one
    stage: int | None = None  # None without a pipeline
    of: str = GRADIENT  # or WEIGHTS, or one of `options.ACCEPTABLE`


def is_a_factor(ratio: float, error: float) -> bool:
    """Whether the gradient points the right way, and only its size is wrong."""
    off_course = math.sqrt(abs(error * error - (ratio - 1) * (ratio - 1)))
    return off_course <= 1e-7 + 0.05 * min(abs(ratio), 4 * error)


class LossWeight(NamedTuple):
    """What one micro-batch's loss was multiplied by, without the loss scale and the mean over replicas."""

    given: float
    wanted: float


class Depth(NamedTuple):
    """How far the deep check got."""

    step: int = 0
    covered: int = 0  # of the `parameters` that got a gradient
    parameters: int = 0
    operations: int = 0  # on all ranks
    unfollowed: int = 0  # of those
    functions: int = 0  # the kinds of custom ones that were judged
    error: float = 0.0  # of the whole gradient
    tolerance: float = 0.0
    reason: str = ""  # why it has no verdict


@dataclasses.dataclass
class Report:
    steps: list[int] = dataclasses.field(default_factory=list)  # those that were judged
    parameters: list[Key] = dataclasses.field(default_factory=list)  # those that were compared
    outside_optimizer: list[Key] = dataclasses.field(default_factory=list)  # those with a gradient, in no optimizer
    unsampled: list[Key] = dataclasses.field(default_factory=list)  # whose gradient was zero in every sampled element
    findings: list[Mismatch] = dataclasses.field(default_factory=list)
    audit_findings: list[Finding] = dataclasses.field(default_factory=list)
    worst_error: float = 0.0
    tolerance: float = 0.0  # of one parameter; wider where its terms cancel
    factor_tolerance: float = 0.0  # of a factor that all share
    tokens_weigh_alike: bool = False  # in every step, a cross-entropy was seen to be the mean over all its tokens
    loss_is_judged: bool = False  # and the loss had no other term
    notes: list[str] = dataclasses.field(default_factory=list)  # what is odd, and no mismatch
    loss_weights: list[LossWeight] = dataclasses.field(default_factory=list)  # of the last judged step
    not_covered: list[str] = dataclasses.field(default_factory=list)
    reason: str = "no optimizer step has been taken"  # why nothing was judged, or the check gave up
    depth: Depth | None = None  # of a deep check, once it has judged a step

    @property
    def why_not_checked(self) -> str:
        if not self.steps:
            return self.reason
        if self.depth is not None and self.depth.reason and not self.findings:
            return f"the deep check has no verdict: {self.depth.reason}"
        return ""

    @property
    def verdict(self) -> str:
        return MISMATCH if self.findings else NOT_CHECKED if self.why_not_checked else MATCH

    def note(self, gap: str) -> None:
        if gap not in self.not_covered:
            self.not_covered.append(gap)
