"""The report of `ds-gradfix check`."""

from __future__ import annotations

from typing import Any, Sequence

from ...checking.options import ACCEPTABLE
from ...checking.report import MATCH, MISMATCH, LossWeight
from ...checking.words import loss_weights
from .outcome import FAILED, TrialRun

_NEVER_COVERED = "what the loss computes, {}the optimizer's own arithmetic, and later steps"
_CONCLUSIONS = {
    (MATCH, MATCH): "With and without the patches, {good}.",
    (MISMATCH, MATCH): "Without the patches this job trains on wrong gradients. With them {good}.",
    (FAILED, MATCH): "Without the patches this job fails. With them {good}.",
    (MISMATCH, MISMATCH): "This job trains on wrong gradients, and the patches do not mend it.",
    (MATCH, MISMATCH): "The patches make this job wrong. Run it with DS_GRADFIX=0, and please report this.",
}
_RIGHT, _NO_LOSS_SEEN = "its gradients are right", "its gradients are those of its loss, which was not judged"


def as_text(runs: Sequence[TrialRun]) -> str:
    # The output of a failed stock run would only bury the news that the patched one is right.
    parts = [*_excerpts(runs[-1]), *map(_section, runs), f"Never covered: {_never_covered(runs)}."]
    return "\n\n".join(filter(None, [*parts, _conclusion(*runs) if len(runs) == 2 else ""]))


def _never_covered(runs: Sequence[TrialRun]) -> str:
    is_deep = any(check["deep"] for check in runs[-1].checks)
    return _NEVER_COVERED.format("" if is_deep else "backward inside the model (see --deep), ")


def _conclusion(stock: TrialRun, patched: TrialRun) -> str:
    findings = [finding for check in patched.checks for finding in check["findings"]]
    if findings and all(finding["of"] in ACCEPTABLE for finding in findings):
        both = "" if stock.verdict == MISMATCH else " Without the patches the check did not get to see it."
        return f"The fault lies in this job's loss, loop or model, where no patch reaches.{both}"
    if stock.verdict == patched.verdict == MATCH and patched.changed:
        return (
            f"The check found no fault in either run, but {', '.join(patched.changed)} changed the results: "
            "without the patches this job has a fault that the check does not cover."
        )
    good = _RIGHT if all(check["loss_is_judged"] for check in patched.checks) else _NO_LOSS_SEEN
    return _CONCLUSIONS.get((stock.verdict, patched.verdict), "").format(good=good)


def _excerpts(run: TrialRun) -> list[str]:
    is_shown_anyway = any(run.first_error in line for line in run.output)
    excerpts = {"first error": [] if is_shown_anyway else run.traceback, "last lines of output": run.output}
    return [
        "\n".join([f"The {run.name} run's {title}:", *(f"  | {line}" for line in lines)])
        for title, lines in excerpts.items()
        if lines and not run.went_well
    ]


def _reason(run: TrialRun) -> str:
    if run.failure:
        return run.failure
    reasons = [check["reason"] for check in run.checks if check["reason"]]
    no_engine = "no DeepSpeed engine or Megatron-Core optimizer was seen"
    return "; ".join(filter(None, [*(reasons if run.checks else [no_engine]), run.ended_early]))


def _section(run: TrialRun) -> str:
    judged = [check for check in run.checks if check["steps"]]
    lines = []
    if not run.is_judged:
        lines.append(f"{run.verdict}: {_reason(run)}")
    for number, check in enumerate(run.checks, 1):
        if check in judged:
            lines += [f"engine {number}: " * (len(run.checks) > 1) + check["text"][0], *check["text"][1:]]
            if weights := [LossWeight(**weight) for weight in check["loss_weights"]]:
                lines.append(f"weight of a micro-batch's loss: {loss_weights(weights)}")
    if run.is_judged and (why := run.failure or run.ended_early):
        lines.append(f"ended early: {why}")
    if run.first_error:
        lines.append(f"first error: {run.first_error:.300}")
    lines += [f"the view may have refused a write: {each}" for each in run.refused_writes]
    if run.name == "patched" and run.statuses:
        lines.append(f"patches that acted: {', '.join(run.acted) or 'none'}")
    if run.skipped_uploads:
        lines.append(f"uploads that were left out: {', '.join(run.skipped_uploads)}")
    if run.log:
        lines.append(f"the whole log: {run.log}")
    return f"{run.name:9}" + f"\n{'':9}".join(lines)


def as_json(runs: Sequence[TrialRun], exit_code: int) -> dict[str, Any]:
    return {
        "ok": exit_code == 0,
        "verdict": runs[-1].verdict,
        "runs": {run.name: _run_as_json(run) for run in runs},
        "never_covered": _never_covered(runs),
    }


def _run_as_json(run: TrialRun) -> dict[str, Any]:
    return {
        "verdict": run.verdict,
        "reason": (run.failure or run.ended_early or None) if run.is_judged else _reason(run),
        "checks": run.checks,
        "patches_acted": run.acted,
        "patches_changed_results": run.changed,
        "skipped_saves": run.skipped_uploads,
        "refused_writes": run.refused_writes,
        "first_error": run.first_error or None,
        "output": [] if run.went_well else run.output,
        "log": run.log,
    }
