"""What the finished runs of a schedule say about each patch, and about the whole."""

from __future__ import annotations

from typing import NamedTuple

from .plan import Entry
from .schedule import Run, Schedule
from .trial import Verdict


class Row(NamedTuple):
    entry: Entry
    ranks: int = 0
    backend: str = ""  # nccl or gloo
    stock: Verdict | None = None
    patched: Verdict | None = None  # the worst of the patched runs
    by_communicators: tuple[tuple[str, Verdict], ...] = ()
    same_bits: bool | None = None  # whether stock and patched agree bit for bit; None unless stock is right


class Outcome(NamedTuple):
    device: str
    rows: list[Row]  # less the fixtures whose turn has not come
    runs_left: int
    not_verified: str

    @property
    def wrong(self) -> list[Row]:
        return [row for row in self.rows if row.patched and not row.patched.right]

    @property
    def ok(self) -> bool:
        return not (self.wrong or self.not_verified)


def outcome_of(schedule: Schedule) -> Outcome:
    rows = [row for entry in schedule.entries if (row := _row_of(entry, schedule))]
    left = len(schedule.runs_left())
    return Outcome(schedule.request.device, rows, left, _why_unverified(rows, schedule, left))


def _row_of(entry: Entry, schedule: Schedule) -> Row | None:
    if entry.skipped:
        return Row(entry)
    ranks, runs = schedule.fixture_of(entry).ranks, schedule.runs_of(entry.framework, entry.fixture)
    ways = schedule.communicators_for(ranks)
    refused = {way: Verdict("unsupported", why.detail) for way in ways if (why := schedule.refusal_of(ranks, way))}
    patched = {run.transport: verdict for run in runs if not run.stock and (verdict := schedule.verdict_of(run))}
    first = patched.get(runs[0].transport) if runs else refused[ways[0]]
    if first is None:
        return None
    if first.result == "unsupported":
        return Row(entry._replace(skipped=first.detail))
    stock, by_way = schedule.verdict_of(runs[1]), {**refused, **patched}
    return Row(
        entry,
        ranks,
        backend="gloo" if runs[0].transport == "gloo" else "nccl",
        stock=stock,
        patched=max(patched.values(), key=lambda verdict: (not verdict.right, verdict.error or 0)),
        by_communicators=tuple((way, by_way[way]) for way in ways if way in by_way),
        same_bits=stock.digests == first.digests if stock and stock.result == "ok" else None,
    )


def _why_unverified(rows: list[Row], schedule: Schedule, runs_left: int) -> str:
    reasons = [row.entry.skipped for row in rows if row.entry.is_broken][:1]
    alone = [schedule.finished[run].verdict for run in sorted(schedule.finished, key=_lazy_first) if not run.fixture]
    reasons += [verdict.detail for verdict in alone if verdict.result in ("crash", "hang")][:1]
    needed = [row for row in rows if row.entry.is_needed]
    if runs_left:
        reasons.append(f"runs not yet made: {runs_left}")
    elif needed and not (reasons or any(row.patched for row in needed)):
        reasons.append(f"no fixture could run: {needed[0].entry.skipped}")
    return "; ".join(reason.rstrip(".") for reason in reasons)


def _lazy_first(run: Run) -> tuple[int, bool]:
    """The simplest way in which NCCL fails is the one to quote."""
    return run.ranks, run.transport != "lazy"
