"""Check one framework's patches against whichever release of it is importable. Run by matrix.py."""

from __future__ import annotations

import contextlib
import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Framework, Patch, PatchStatus, State
from ds_gradfix.registry.releases import may_hold, why_unaffected
from ds_gradfix.verify.fixture import Fixture, fixtures_of
from ds_gradfix.verify.trial import STOCK, Plugin, Verdict, preload, run_fixture


class CannotRun(Exception):
    pass


def run_patched(framework: Framework, fixture: Fixture) -> Verdict:
    verdict = run_fixture(framework, fixture)
    if verdict.result == "unsupported":
        raise CannotRun
    return verdict


def check_inside(framework: Framework, patch: Patch, fixtures: list[Fixture], status: PatchStatus) -> str:
    """Inside its range a patch is applied, stock fails, and this very patch is what mends it."""
    if status.state is not State.APPLIED:
        return f"in range, but {status.state}: {status.reason}"
    fixture = next((fixture for fixture in fixtures if may_hold(fixture.fails_on, status.version)), None)
    if fixture is None:
        return "in range, but no fixture claims to fail here"
    if not (patched := run_patched(framework, fixture)).right:
        return f"{fixture.name} fails with the patches: {patched}"
    if not fixture.is_hidden_on(status.version) and run_fixture(framework, fixture, STOCK).right:
        return f"the range is too wide: stock passes {fixture.name}"
    if run_fixture(framework, fixture, Plugin(disable=(patch.id,))).right:
        return f"the range is too wide: {fixture.name} passes without the patch"
    return ""


def check_outside(framework: Framework, fixtures: list[Fixture]) -> str:
    """Outside it the fault is absent. The other patches stay on, or their faults would be taken for this one."""
    for fixture in {fixture.fails_on: fixture for fixture in reversed(fixtures)}.values():
        if not (verdict := run_patched(framework, fixture)).right:
            return f"the range is too narrow: {fixture.name} fails: {verdict}"
    return ""


def probe(framework: Framework, only: list[str]) -> dict[str, Any]:
    preload(framework)
    runnable = [fixture for fixture in fixtures_of(framework) if not fixture.obstacle(framework)]
    patches = {}
    for patch, status in zip(REGISTRY.patches(framework), REGISTRY.status([framework])):
        if only and patch.id not in only:
            continue
        fixtures = [fixture for fixture in runnable if fixture.proves == patch.id]
        patches[patch.id] = {"finding": "not run", "problem": ""}
        with contextlib.suppress(CannotRun):
            if fixtures and why_unaffected(framework, patch):
                patches[patch.id] = {"finding": "absent", "problem": check_outside(framework, fixtures)}
            elif fixtures:
                patches[patch.id] = {"finding": "mended", "problem": check_inside(framework, patch, fixtures, status)}
    return {
        "version": status.version,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "patches": patches,
    }


if __name__ == "__main__":
    name, report, *ids = sys.argv[1:]
    chosen = next(framework for framework in REGISTRY.frameworks if framework.name == name)
    Path(report).write_text(json.dumps(probe(chosen, ids)))
