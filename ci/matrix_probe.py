"""Check one framework's patches against whichever release of it is importable. Run by matrix.py."""

from __future__ import annotations

import argparse
import functools
import json
import platform
from pathlib import Path
from typing import Any

import torch
from signatures import mismatches

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Framework, Patch, PatchStatus, State
from ds_gradfix.registry.recognise import Code, recognise
from ds_gradfix.registry.releases import is_past, may_hold, why_unaffected
from ds_gradfix.verify.fixture import Fixture, fixtures_of
from ds_gradfix.verify.trial import STOCK, Plugin, preload, run_fixture

run = functools.lru_cache(maxsize=None)(run_fixture)


def check_inside(framework: Framework, patch: Patch, fixtures: list[Fixture], status: PatchStatus) -> str:
    """Inside its range a patch is applied, stock fails, and this very patch is what mends it."""
    if status.state is not State.APPLIED:
        return f"in range, but {status.state}: {status.reason}"
    if mismatch := next(mismatches(framework, patch), ""):
        return mismatch
    for fixture in fixtures:
        if not (patched := run(framework, fixture)).right:
            return f"{fixture.name} fails with the patches: {patched}"
        if not fixture.is_hidden_on(status.version) and run(framework, fixture, STOCK).right:
            return f"the range is too wide: stock passes {fixture.name}"
        dependants = [other for other in REGISTRY.patches(framework) if patch.id in other.requires]
        if fixture.hidden_on and not all(why_unaffected(framework, other) for other in dependants):
            continue  # the patch that uncovers the fault goes off with this one
        if run(framework, fixture, Plugin(disable=(patch.id,))).right:
            return f"the range is too wide: {fixture.name} passes without the patch"
    return "" if fixtures else "in range, but no fixture claims to fail here"


def check_outside(framework: Framework, fixtures: list[Fixture]) -> str:
    """Outside it the fault is absent. The other patches stay on, or their faults would be taken for this one."""
    for fixture in fixtures:
        if not (verdict := run(framework, fixture)).right:
            return f"the range is too narrow: {fixture.name} fails: {verdict}"
    return ""


def check_probe(patch: Patch, version: str | None) -> str:
    """A checkout of this release would be judged by its code, so the probe must not find the fault there."""
    if not is_past(patch, version):
        return ""
    code, reason, *_ = recognise(patch)
    wrong = code is Code.FAULTY or (code is Code.UNKNOWN and may_hold(f"<={patch.fixed_in}", version))
    return f"past its range, the probe finds the code {code.value}. {reason}" if wrong else ""


def check(framework: Framework, patch: Patch, status: PatchStatus, every_fixture: bool) -> dict[str, str]:
    fixtures = [each for each in fixtures_of(framework) if each.proves == patch.id and not each.obstacle(framework)]
    is_outside = bool(why_unaffected(framework, patch))
    if is_outside:  # one for each part of the range
        chosen = list({fixture.fails_on: fixture for fixture in reversed(fixtures)}.values())
    else:
        chosen = [each for each in fixtures if may_hold(each.fails_on, status.version)][: None if every_fixture else 1]
    supported = [fixture for fixture in chosen if run(framework, fixture).result != "unsupported"]
    problem = check_probe(patch, status.version)
    if not fixtures or (chosen and not supported):
        return {"finding": "not run", "problem": problem}
    if is_outside:
        return {"finding": "absent", "problem": problem or check_outside(framework, supported)}
    return {"finding": "mended", "problem": check_inside(framework, patch, supported, status)}


def probe(framework: Framework, only: list[str], every_fixture: bool) -> dict[str, Any]:
    preload(framework)
    rows = [REGISTRY.status_if_enabled(patch.id) for patch in REGISTRY.patches(framework)]
    pairs = [(patch, status) for patch, status in zip(REGISTRY.patches(framework), rows) if patch.id in only]
    return {
        "version": rows[0].version,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "patches": {patch.id: check(framework, patch, status, every_fixture) for patch, status in pairs},
    }


if __name__ == "__main__":
    frameworks = {framework.name: framework for framework in REGISTRY.frameworks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("report", type=Path)
    parser.add_argument("ids", nargs="+")
    parser.add_argument("--every-fixture", action="store_true")
    options = parser.parse_args()
    options.report.write_text(json.dumps(probe(frameworks[options.framework], options.ids, options.every_fixture)))
