"""What `verify` prints: a line for each run as it ends, and then a table or JSON."""

from __future__ import annotations

import math
import time
from typing import Any

from ..checking.audit.findings import counted
from ..verify.outcome import Outcome, Row
from ..verify.schedule import Run, Schedule
from ..verify.trial import Verdict
from .output import table


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 100 else f"{max(seconds, 0):.0f} s"


class ProgressLines:
    def __init__(self, schedule: Schedule, deadline: float) -> None:
        self._schedule, self._deadline = schedule, deadline
        self._started, self._earlier = time.monotonic(), len(schedule.finished)

    def line_for(self, run: Run) -> str:
        finished, left, now = self._schedule.finished, len(self._schedule.runs_left()), time.monotonic()
        pace = (now - self._started) / (len(finished) - self._earlier)
        budget = f", and {_duration(self._deadline - now)} of the budget" if self._deadline < math.inf else ""
        subject = run.fixture or counted(run.ranks, "rank")
        how = f" ({run.transport})" * (self._schedule.request.device == "cuda")
        part = f"{run.part}, stock" if run.stock and run.part != "stock" else run.part
        return (
            f"[{len(finished)}/{len(finished) + left}] {part}: {subject}{how}: {finished[run].verdict.result}. "
            f"About {_duration(pace * left)} left{budget}."
        )


def verdict_as_json(verdict: Verdict) -> dict[str, Any]:
    finite = verdict.error is not None and verdict.error < math.inf
    return {"result": verdict.result, "error": verdict.error if finite else None, "detail": verdict.detail}


def _row_as_json(row: Row) -> dict[str, Any]:
    entry = row.entry
    found = {
        "patch": entry.patch or None,
        "fixture": entry.fixture or None,
        "skipped": entry.skipped or None,
        "backend": row.backend or None,
        "stock": row.stock and verdict_as_json(row.stock),
        "patched": row.patched and verdict_as_json(row.patched),
    }
    ways = {way: verdict_as_json(verdict) for way, verdict in row.by_communicators}
    return {**found, "communicators": ways} if ways else found


def as_json(outcome: Outcome) -> dict[str, Any]:
    return {"device": outcome.device, "ok": outcome.ok, "results": list(map(_row_as_json, outcome.rows))}


def _failure(row: Row, label: str) -> str:
    ways = " and ".join(way for way, verdict in row.by_communicators if verdict.result in ("wrong", "crash", "hang"))
    how = f" with {ways} communicators" if ways else ""
    return f"{row.entry.patch or row.entry.fixture} FAILED{how}{label}: {row.patched}"


def as_text(outcome: Outcome) -> str:
    def label(row: Row) -> str:
        return " over gloo" * (outcome.device == "cuda" and row.backend == "gloo")

    cells = [("PATCH", "FIXTURE", "STOCK", "PATCHED", "LARGEST ERROR")]
    for row in outcome.rows:
        names = row.entry.patch or "-", row.entry.fixture or "-"
        if row.patched:
            stock = row.stock or Verdict("-")
            on_stock = f"wrong ({stock.error:.2g})" if stock.result == "wrong" else stock.result
            error = "-" if row.patched.error is None else f"{row.patched.error:.1e}"
            cells.append((*names, on_stock, row.patched.result + label(row), error))
        else:
            cells.append((*names, "-", "skipped", row.entry.skipped))
    ran, staged = sum(row.patched is not None for row in outcome.rows), sum(map(bool, map(label, outcome.rows)))
    backend = (
        f"NCCL for {ran - staged} and gloo for {staged}" if staged else "NCCL" if outcome.device == "cuda" else "gloo"
    )
    summary = (
        f"{ran - len(outcome.wrong)} of {ran} patched runs are right, on {outcome.device} with {backend}; "
        f"{len(outcome.rows) - ran} skipped."
    )
    return "\n".join([table(cells), "", *(_failure(row, label(row)) for row in outcome.wrong), summary])
