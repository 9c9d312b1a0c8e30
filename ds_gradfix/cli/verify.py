"""Run each applicable patch's fixtures on real ranks, stock and patched, against single-process PyTorch."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import sys
from typing import Any, Iterator, NamedTuple, Sequence

from .. import activation
from ..activation.settings import check_ids
from ..errors import GradfixError
from ..registry import Framework, Patch, State
from ..registry.releases import may_hold, why_unaffected
from ..verify import compiled_ops
from ..verify.fixture import Fixture, fixtures_of, is_installed
from ..verify.trial import PATCHED, STOCK, Verdict, nccl_refusals, preload, run_fixture
from .output import stdout_to_stderr, table
from .record import Record, without_private_names

_COMMUNICATORS = {"both": ("lazy", "eager"), "lazy": ("lazy",), "eager": ("eager",)}
_RECORDED_OUTPUT = 8000  # characters of what the ranks of a failed run printed


class Row(NamedTuple):
    patch: str  # empty for a fixture that is about no patch in particular
    framework: Framework
    fixture: Fixture | None = None
    skipped: str = ""
    stock: Verdict | None = None
    patched: Verdict | None = None
    is_needed: bool = True
    is_broken: bool = False  # its framework is installed, and failed to import
    by_communicators: tuple[tuple[str, Verdict], ...] = ()  # on GPUs: the patched runs, of which `patched` is the worst


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="patches to verify (default: all that apply here)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: cuda with 2+ GPUs")
    parser.add_argument(
        "--communicators",
        choices=_COMMUNICATORS,
        default="both",
        help="on cuda: whether NCCL connects at first use (lazy) or with each group (eager, as with device_id)",
    )
    parser.add_argument("--record", metavar="FILE", help="write hardware, versions and results to this new file")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    ids = check_ids(options.ids, "the command line", activation.known_ids)
    runs_all = options.record is not None and not ids
    with stdout_to_stderr(), compiled_ops.allowed() if runs_all else contextlib.nullcontext():
        device, gpus = _choose_device(options.device)
        record = None if options.record is None else Record(options.record, device)
        frameworks, rows = activation.REGISTRY.frameworks, []
        plan = [row for framework in frameworks for row in _plan(framework, ids, device, gpus, runs_all)]
        for row in _run(plan, device, _COMMUNICATORS[options.communicators]):
            rows.append(row)
            if record:
                record.write({**_outcome(rows, device, recorded=True), "ok": False}, complete=False)
    wrong, gap = _wrong(rows), _why_unverified(rows)
    print(json.dumps(_outcome(rows, device), indent=2) if options.json else _as_text(rows, wrong, device))
    if record:
        record.write({**_outcome(rows, device, recorded=True), "not_verified": gap or None}, complete=True)
        print(f"The record is in {options.record}.", file=sys.stderr)
    if gap:
        print(f"ds-gradfix: not verified: {gap}", file=sys.stderr)
    return 1 if wrong else 3 if gap else 0


def _wrong(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.patched and not row.patched.right]


def _why_unverified(rows: list[Row]) -> str:
    if broken := [row for row in rows if row.is_broken]:
        return broken[0].skipped
    if refusals := nccl_refusals():
        return refusals[0]
    needed = [row for row in rows if row.is_needed]
    return f"no fixture could run: {needed[0].skipped}" if needed and not any(row.patched for row in needed) else ""


def _choose_device(wanted: str) -> tuple[str, int]:
    if not is_installed("torch"):
        raise GradfixError("verify trains small models, which needs torch, and torch is not installed")
    import torch

    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if wanted == "cuda" and not gpus:
        raise GradfixError("--device cuda was asked for, but torch finds no GPU")
    if wanted == "auto" and gpus == 1:
        print("Running on the CPU. With --device cuda the ranks share this machine's GPU.", file=sys.stderr)
    return "cuda" if wanted == "cuda" or gpus >= 2 else "cpu", gpus


def _plan(framework: Framework, ids: Sequence[str], device: str, gpus: int, runs_all: bool) -> Iterator[Row]:
    patches = [patch for patch in activation.REGISTRY.patches(framework) if not ids or patch.id in ids]
    if not patches or (not ids and not is_installed(framework.module)):
        return
    if problem := _load(framework, device):
        yield from (
            Row(patch.id, framework, skipped=problem, is_broken=is_installed(framework.module)) for patch in patches
        )
        return
    for patch in patches:
        yield from _plan_patch(framework, patch, bool(ids), device, gpus)
    for fixture in fixtures_of(framework) if runs_all else ():
        if not fixture.proves:
            yield Row("", framework, fixture, fixture.obstacle(framework, device, gpus), is_needed=False)


def _load(framework: Framework, device: str) -> str:
    if not is_installed(framework.module):
        return f"{framework.name} is not installed"
    print(f"Loading {framework.name}", file=sys.stderr, flush=True)
    try:
        if device == "cpu":
            preload(framework)
        importlib.import_module(framework.module)
    except Exception as error:
        return f"importing {framework.module} raised {type(error).__name__}: {error}"
    return ""


def _plan_patch(framework: Framework, patch: Patch, named: bool, device: str, gpus: int) -> Iterator[Row]:
    """A patch that is needed but off is run all the same: that the job is still wrong is the finding."""
    status = next(row for row in activation.REGISTRY.status([framework]) if row.id == patch.id)
    if status.state is State.NOT_NEEDED or (status.state is not State.APPLIED and why_unaffected(framework, patch)):
        yield from [Row(patch.id, framework, skipped=f"not needed: {status.reason}", is_needed=False)] if named else []
        return
    own = [each for each in fixtures_of(framework) if each.proves == patch.id]
    fixtures = [each for each in own if each.races_on or may_hold(each.fails_on, status.version)]
    yield from (Row(patch.id, framework, each, each.obstacle(framework, device, gpus)) for each in fixtures)
    if named and not fixtures:
        yield Row(patch.id, framework, skipped="no fixture shows a fault that it mends", is_needed=patch.mends)


def _run(plan: list[Row], device: str, communicators: Sequence[str]) -> Iterator[Row]:
    for number, row in enumerate(plan, 1):
        if row.fixture and not row.skipped:
            print(f"[{number}/{len(plan)}] {row.patch or '-'}: {row.fixture.name}", file=sys.stderr, flush=True)
            # A lone rank has nobody to connect to.
            ways = communicators if device == "cuda" and row.fixture.ranks > 1 else ("lazy",)
            row = _run_row(row, row.fixture, device, ways)
        yield row


def _run_row(row: Row, fixture: Fixture, device: str, ways: Sequence[str]) -> Row:
    runs = {way: run_fixture(row.framework, fixture, PATCHED, device, eager=way == "eager") for way in ways}
    possible = [way for way in ways if runs[way].result != "unsupported"]
    if not possible:
        return row._replace(skipped=runs[ways[0]].detail)
    stock = run_fixture(row.framework, fixture, STOCK, device, eager=possible[0] == "eager")
    worst = max((runs[way] for way in possible), key=lambda verdict: (not verdict.right, verdict.error or 0))
    return row._replace(stock=stock, patched=worst, by_communicators=tuple(runs.items()) if device == "cuda" else ())


def _outcome(rows: list[Row], device: str, recorded: bool = False) -> dict[str, Any]:
    results = [{**_as_json(row), **(_for_the_record(row) if recorded else {})} for row in rows]
    return {"device": device, "ok": not (_wrong(rows) or _why_unverified(rows)), "results": results}


def _as_json(row: Row) -> dict[str, Any]:
    def plain(verdict: Verdict | None) -> dict[str, Any] | None:
        if verdict is None:
            return None
        finite = verdict.error is not None and verdict.error < float("inf")
        return {"result": verdict.result, "error": verdict.error if finite else None, "detail": verdict.detail}

    fixture = row.fixture and row.fixture.name
    results = {"stock": plain(row.stock), "patched": plain(row.patched)}
    if row.by_communicators:
        results["communicators"] = {way: plain(verdict) for way, verdict in row.by_communicators}
    return {"patch": row.patch or None, "fixture": fixture, "skipped": row.skipped or None, **results}


def _for_the_record(row: Row) -> dict[str, Any]:
    if not (row.fixture and row.stock and row.patched):
        return {}
    return {
        "ranks": row.fixture.ranks,
        "same_bits": row.stock.digests == row.patched.digests if row.stock.result == "ok" else None,
        "output": None if row.patched.right else without_private_names(row.patched.output[-_RECORDED_OUTPUT:]),
    }


def _failure(row: Row) -> str:
    ways = " and ".join(way for way, verdict in row.by_communicators if verdict.result in ("wrong", "crash", "hang"))
    subject = row.patch or (row.fixture and row.fixture.name)
    return f"{subject} FAILED{ways and f' with {ways} communicators'}: {row.patched}"


def _as_text(rows: list[Row], wrong: list[Row], device: str) -> str:
    cells = [("PATCH", "FIXTURE", "STOCK", "PATCHED", "LARGEST ERROR")]
    for row in rows:
        patch, name = row.patch or "-", row.fixture.name if row.fixture else "-"
        if row.stock and row.patched:
            stock = f"wrong ({row.stock.error:.2g})" if row.stock.result == "wrong" else row.stock.result
            error = "-" if row.patched.error is None else f"{row.patched.error:.1e}"
            cells.append((patch, name, stock, row.patched.result, error))
        else:
            cells.append((patch, name, "-", "skipped", row.skipped))
    ran = sum(row.patched is not None for row in rows)
    backend = "NCCL" if device == "cuda" else "gloo"
    lines = [table(cells), "", *map(_failure, wrong)]
    summary = (
        f"{ran - len(wrong)} of {ran} patched runs are right, on {device} with {backend}; {len(rows) - ran} skipped."
    )
    return "\n".join([*lines, summary])
