"""What an audit finds, and how that is put into words."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from ... import log

NO_GRADIENT, ONLY_ZEROS, NON_FINITE = "no gradient", "only zeros", "a non-finite gradient"
_MOST_NAMES, _MOST_CAUSES = 6, 5
_MOST_LETTERS = 100  # of all names in one line; a single one of PEFT's has 70


class Finding(NamedTuple):
    parameter: str
    problem: str  # one of the three above
    rank: int
    stage: int | None  # None without a pipeline
    module: str | None = None  # where the graph was cut, if that is known; "" is the model itself
    cause: str = ""


def lines(findings: Sequence[Finding], steps: int) -> list[str]:
    """One line for each problem, and under it the first few causes."""
    by_problem: dict[str, dict[str, list[str]]] = {}
    for finding in findings:
        by_problem.setdefault(finding.problem, {}).setdefault(finding.cause, []).append(finding.parameter)
    said = []
    for problem, by_cause in by_problem.items():
        rank, stage = findings[0].rank, findings[0].stage
        where = f"rank {rank}" if stage is None else f"rank {rank}, stage {stage}"
        count = counted(sum(map(len, by_cause.values())), "trainable parameter")
        causes = list(by_cause.items())
        details = [listed(names) + (f": {cause}" if cause else "") for cause, names in causes[:_MOST_CAUSES]]
        if rest := [name for _, names in causes[_MOST_CAUSES:] for name in names]:
            details.append(f"{listed(rest)}: other causes")
        said.append("\n  ".join([f"audit, {where}: {count} got {problem} in {counted(steps, 'step')}", *details]))
    return said


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: list[str]) -> str:
    lengths = itertools.accumulate(len(name) + 2 for name in names[:_MOST_NAMES])
    return log.listed(names, max(1, sum(length <= _MOST_LETTERS for length in lengths)))
