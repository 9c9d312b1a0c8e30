"""Run each applicable patch's fixtures on real ranks, stock and patched, against single-process PyTorch."""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from typing import Any, Iterator, NamedTuple, Sequence

from .. import activation
from ..activation.settings import check_ids
from ..errors import GradfixError
from ..registry import Framework, Patch, State
from ..registry.releases import may_hold, why_unaffected
from ..verify.fixture import Fixture, fixtures_of, is_installed
from ..verify.trial import PATCHED, STOCK, Verdict, preload, run_fixture
from .output import stdout_to_stderr, table


class Row(NamedTuple):
    patch: str
    framework: Framework
    fixture: Fixture | None = None
    skipped: str = ""
    stock: Verdict | None = None
    patched: Verdict | None = None
    is_needed: bool = True
    is_broken: bool = False  # its framework is installed, and failed to import


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="patches to verify (default: all that apply here)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: cuda with 2+ GPUs")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    ids = check_ids(options.ids, "the command line", activation.known_ids)
    with stdout_to_stderr():
        device, gpus = _choose_device(options.device)
        frameworks = activation.REGISTRY.frameworks
        rows = _run([row for framework in frameworks for row in _plan(framework, ids, device, gpus)], device)
    wrong = [row for row in rows if row.patched and not row.patched.right]
    gap = _why_unverified(rows)
    if options.json:
        results = [_as_json(row) for row in rows]
        print(json.dumps({"device": device, "ok": not (wrong or gap), "results": results}, indent=2))
    else:
        print(_as_text(rows, wrong, device))
    if gap:
        print(f"ds-gradfix: not verified: {gap}", file=sys.stderr)
    return 1 if wrong else 3 if gap else 0


def _why_unverified(rows: list[Row]) -> str:
    if broken := [row for row in rows if row.is_broken]:
        return broken[0].skipped
    needed = [row for row in rows if row.is_needed]
    return f"no fixture could run: {needed[0].skipped}" if needed and not any(row.patched for row in needed) else ""


def _choose_device(wanted: str) -> tuple[str, int]:
    if not is_installed("torch"):
        raise GradfixError("verify trains small models, which needs torch, and torch is not installed")
    import torch

    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if wanted == "cuda" and not gpus:
        raise GradfixError("--device cuda was asked for, but torch finds no GPU")
    return "cuda" if wanted == "cuda" or gpus >= 2 else "cpu", gpus


def _plan(framework: Framework, ids: Sequence[str], device: str, gpus: int) -> Iterator[Row]:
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
    fixtures = [f for f in fixtures_of(framework) if f.proves == patch.id and may_hold(f.fails_on, status.version)]
    yield from (Row(patch.id, framework, each, each.obstacle(framework, device, gpus)) for each in fixtures)
    if named and not fixtures:
        yield Row(patch.id, framework, skipped="no fixture shows a fault that it mends", is_needed=patch.mends)


def _run(plan: list[Row], device: str) -> list[Row]:
    rows = []
    for number, row in enumerate(plan, 1):
        if row.fixture and not row.skipped:
            print(f"[{number}/{len(plan)}] {row.patch}: {row.fixture.name}", file=sys.stderr, flush=True)
            stock, patched = (run_fixture(row.framework, row.fixture, plugin, device) for plugin in (STOCK, PATCHED))
            is_gap = patched.result == "unsupported"
            row = row._replace(skipped=patched.detail) if is_gap else row._replace(stock=stock, patched=patched)
        rows.append(row)
    return rows


def _as_json(row: Row) -> dict[str, Any]:
    def plain(verdict: Verdict | None) -> dict[str, Any] | None:
        if verdict is None:
            return None
        finite = verdict.error is not None and verdict.error < float("inf")
        return {"result": verdict.result, "error": verdict.error if finite else None, "detail": verdict.detail}

    fixture = row.fixture and row.fixture.name
    results = {"stock": plain(row.stock), "patched": plain(row.patched)}
    return {"patch": row.patch, "fixture": fixture, "skipped": row.skipped or None, **results}


def _as_text(rows: list[Row], wrong: list[Row], device: str) -> str:
    cells = [("PATCH", "FIXTURE", "STOCK", "PATCHED", "LARGEST ERROR")]
    for row in rows:
        name = row.fixture.name if row.fixture else "-"
        if row.stock and row.patched:
            stock = f"wrong ({row.stock.error:.2g})" if row.stock.result == "wrong" else row.stock.result
            error = "-" if row.patched.error is None else f"{row.patched.error:.1e}"
            cells.append((row.patch, name, stock, row.patched.result, error))
        else:
            cells.append((row.patch, name, "-", "skipped", row.skipped))
    ran = sum(row.patched is not None for row in rows)
    backend = "NCCL" if device == "cuda" else "gloo"
    lines = [table(cells), "", *(f"{row.patch} FAILED: {row.patched}" for row in wrong)]
    summary = (
        f"{ran - len(wrong)} of {ran} patched runs are right, on {device} with {backend}; {len(rows) - ran} skipped."
    )
    return "\n".join([*lines, summary])
