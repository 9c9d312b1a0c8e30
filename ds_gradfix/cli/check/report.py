"""The report of `ds-gradfix check`."""

from __future__ import annotations

from typing import Any, Sequence

from ...checking.report import MATCH, MISMATCH, LossWeight
from ...checking.words import loss_weights
from .outcome import FAILED, TrialRun

NEVER_COVERED = "the loss itself, backward inside the model, the optimizer's own arithmetic, and later steps"
_CONCLUSIONS = {
    (MATCH, MATCH): "This job's gradients are right, with and without the patches.",
    (MISMATCH, MATCH): "Without the patches this job trains on wrong gradients. With them it is right.",
    (FAILED, MATCH): "Without the patches this job fails. With them its gradients are right.",
    (MISMATCH, MISMATCH): "This job trains on wrong gradients, and the patches do not mend it.",
    (MATCH, MISMATCH): "The patches make this job wrong. Run it with DS_GRADFIX=0, and please report this.",
}


def as_text(runs: Sequence[TrialRun]) -> str:
    conclusion = _CONCLUSIONS.get((runs[0].verdict, runs[-1].verdict)) if len(runs) == 2 else None
    # The output of a failed stock run would only bury the news that the patched one is right.
    parts = [*_excerpts(runs[-1]), *map(_section, runs)]
    return "\n\n".join([*parts, f"Never covered: {NEVER_COVERED}.", *filter(None, [conclusion])])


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
        "never_covered": NEVER_COVERED,
    }


def _run_as_json(run: TrialRun) -> dict[str, Any]:
    return {
        "verdict": run.verdict,
        "reason": (run.failure or run.ended_early or None) if run.is_judged else _reason(run),
        "checks": run.checks,
        "patches_acted": run.acted,
        "skipped_saves": run.skipped_uploads,
        "refused_writes": run.refused_writes,
        "first_error": run.first_error or None,
        "output": [] if run.went_well else run.output,
        "log": run.log,
    }
