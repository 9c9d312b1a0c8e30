"""Put a report into words that can be read in ten seconds."""

from __future__ import annotations

import itertools
import math
import re
from typing import Iterable, Sequence

from .audit.findings import counted, listed
from .options import ACCEPTABLE, CUSTOM_BACKWARD, SLOPE
from .report import GRADIENT, MISMATCH, Key, LossWeight, Mismatch, Report, is_a_factor

_MOST_GROUPS = 4
_LAYER = re.compile(r"(?:^|\.)(\d+)\.")


def lines(report: Report) -> list[str]:
    """The first line has the verdict."""
    if report.verdict == MISMATCH:
        said = mismatch([each for each in report.findings if each.step == report.findings[0].step], report)
        if later := sorted({each.step for each in report.findings})[1:]:
            said[0] += f" (and in {_numbered('step', later)})"
    elif report.steps:
        what = f"{counted(len(report.parameters), 'parameter')} in {_numbered('step', report.steps)}"
        said = [f"match: {what}, largest error {report.worst_error:.1g} ({_tolerance(report)}); {_loss(report)}"]
        if report.why_not_checked:
            said = [f"not checked: {report.why_not_checked}", f"otherwise a {said[0]}"]
    else:
        return [f"not checked: {report.reason}"]
    return [
        *said,
        *_depth(report),
        *audit(report),
        *(f"note: {note}" for note in report.notes),
        *(f"not covered: {gap}" for gap in gaps(report)),
    ]


def _depth(report: Report) -> list[str]:
    if (depth := report.depth) is None or report.why_not_checked:
        return []
    if depth.reason:
        return [f"deep: not checked: {depth.reason}"]
    operations = f"{depth.operations:,} operations"
    extent = [
        f"{depth.covered} of {counted(depth.parameters, 'parameter')}",
        f"{depth.operations - depth.unfollowed:,} of {operations}" if depth.unfollowed else f"all {operations}",
        *[counted(depth.functions, "custom Function")] * bool(depth.functions),
    ]
    said = f"deep: covered {', '.join(extent)} in step {depth.step}"
    return [said + f", slope off by {depth.error:.1g} (tolerance {depth.tolerance:.2g})" * (not report.findings)]


def _tolerance(report: Report) -> str:
    is_finer = report.factor_tolerance < 0.75 * report.tolerance
    return f"tolerance {report.tolerance:.2g}" + f", {report.factor_tolerance:.2g} for a shared factor" * is_finer


def _loss(report: Report) -> str:
    if report.loss_is_judged:
        return "the loss is a mean over all tokens"
    if report.tokens_weigh_alike:
        return "the cross-entropy is a mean over all tokens, and the loss's other terms are not covered"
    return "the loss itself is not covered"


def kind_of(finding: Mismatch) -> str:
    """The same in each step that has the fault. The cause of a fault in the loss has its size in it."""
    return finding.of if finding.of in ACCEPTABLE else finding.cause


def mismatch(findings: Sequence[Mismatch], report: Report) -> list[str]:
    """The lines for the findings of one step."""
    groups: list[list[Mismatch]] = []
    for finding in (each for each in findings if each.of not in ACCEPTABLE):
        group = next((group for group in groups if _are_alike(group[0], finding)), None)
        groups.append([finding]) if group is None else group.append(finding)
    groups.sort(key=len, reverse=True)
    said = [f"MISMATCH in step {findings[0].step}"]
    for group in groups[:_MOST_GROUPS]:
        said += [f"{_who(group, report)} {_what(group)}", f"  likely cause: {group[0].cause}"]
    if rest := sum(map(len, groups[_MOST_GROUPS:])):
        said.append(f"and {counted(rest, 'more parameter')}")
    return said + [f"{each.of}: {each.cause}" for each in findings if each.of in ACCEPTABLE] + _how_to_accept(findings)


def _how_to_accept(findings: Sequence[Mismatch]) -> list[str]:
    kinds = ",".join(dict.fromkeys(f"accept={each.of}" for each in findings if each.of in ACCEPTABLE))
    if any(each.of in (CUSTOM_BACKWARD, SLOPE) for each in findings):
        return [f"If it is meant, set DS_GRADFIX_CHECK=deep,{kinds}"]
    return [f"PyTorch would do the same. If it is meant, set DS_GRADFIX_CHECK={kinds}"] * bool(kinds)


def audit(report: Report) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for finding in report.audit_findings:
        groups.setdefault((finding.problem, finding.cause), []).append(finding.parameter)
    said = [
        f"audit: {listed(names)} got {problem}{cause and ': '}{cause}" for (problem, cause), names in groups.items()
    ]
    rest = sum(map(len, list(groups.values())[_MOST_GROUPS:]))
    return said[:_MOST_GROUPS] + ([f"audit: and {counted(rest, 'more parameter')}"] if rest else [])


def gaps(report: Report) -> list[str]:
    """What was not covered in this job, beyond what never is."""
    untrained = {finding.parameter for finding in report.audit_findings} | {each.parameter for each in report.findings}
    parameters = {"in no optimizer": report.outside_optimizer, "zero in every sampled element": report.unsampled}
    names = {why: [name for name, _ in keys if name not in untrained] for why, keys in parameters.items()}
    return [*(f"{listed(each)}: {why}" for why, each in names.items() if each), *report.not_covered]


def loss_weights(weights: Sequence[LossWeight]) -> str:
    def shown(values: Iterable[float]) -> str:
        texts = [f"{value:.3g}" for value in values]
        return f"{texts[0]} for each of {len(texts)}" if len(texts) > 1 and len(set(texts)) == 1 else ", ".join(texts)

    is_right = all(math.isclose(*weight, rel_tol=0.01) for weight in weights)
    given = shown(each.given for each in weights)
    return given if is_right else f"{given} (asked for: {shown(each.wanted for each in weights)})"


def _is_scaled(finding: Mismatch) -> bool:
    return finding.of == GRADIENT and is_a_factor(finding.ratio, finding.error)


def _are_alike(one: Mismatch, other: Mismatch) -> bool:
    if (one.cause, _is_scaled(one)) != (other.cause, _is_scaled(other)):
        return False
    return not _is_scaled(one) or math.isclose(one.ratio, other.ratio, rel_tol=0.05, abs_tol=1e-12)


def _what(group: Sequence[Mismatch]) -> str:
    its, worst = "its" if len(group) == 1 else "their", max(each.error for each in group)
    if _is_scaled(group[0]):
        ratio = sorted(each.ratio for each in group)[len(group) // 2]
        times = "of" if 0 < ratio < 1 else "times"
        return "got none" if abs(ratio) < 1e-12 else f"got {ratio:.3g} {times} {its} gradient"
    size = "wrong" if worst > 100 else f"off by {'up to ' * (len(group) > 1)}{100 * worst:.3g}%"
    return f"got a gradient that is {size}" if group[0].of == GRADIENT else f"had values that are {size}"


def _who(group: Sequence[Mismatch], report: Report) -> str:
    keys, everyone = {(each.parameter, each.stage) for each in group}, set(report.parameters)
    if len(keys) > 1 and keys >= everyone:
        return f"all {len(keys)} parameters"
    # Megatron numbers the layers of each stage from zero, so there a layer's number does not identify it.
    numbers_repeat = len({name for name, _ in everyone}) < len(everyone) or any("chunk" in key[0] for key in keys)
    unit, place_of = ("stage", _stage_of) if numbers_repeat else ("layer", _layer_of)
    spared = {place_of(key) for key in everyone - keys}
    places = {place for key in keys if (place := place_of(key)) is not None and place not in spared}
    if len(keys) <= 2 or len({prefix for prefix, _ in places}) != 1:
        places = set()
    names = [each.parameter for each in group if place_of((each.parameter, each.stage)) not in places]
    parts = [_numbered(unit, sorted(number for _, number in places))] if places else []
    return " and ".join(parts + ([listed(names)] if names else []))


def _layer_of(key: Key) -> tuple[str, int] | None:
    found = _LAYER.search(key[0])
    return None if found is None else (key[0][: found.start()], int(found[1]))


def _stage_of(key: Key) -> tuple[str, int] | None:
    return None if key[1] is None else ("", key[1])


def _numbered(noun: str, numbers: Sequence[int]) -> str:
    """Such as "layers 0 to 5, 8"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{noun}{'s' * (len(numbers) > 1)} {listed(texts)}"
