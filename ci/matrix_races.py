"""Check the patches for races between streams, for a release's report. Run by matrix.py, on the emulator."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from emulated.fixture_runs import problem_with_race, shows_its_race
from emulated.ranks import preload

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Framework, Patch
from ds_gradfix.registry.releases import why_unaffected
from ds_gradfix.verify.fixture import fixtures_of


def check(framework: Framework, patch: Patch) -> dict[str, str]:
    fixtures = [each for each in fixtures_of(framework) if each.proves == patch.id and each.races_on]
    if why_unaffected(framework, patch):
        finding = "absent"
    else:
        finding = "mended" if any(shows_its_race(framework, each) for each in fixtures) else "not run"
    problems = filter(None, (problem_with_race(framework, each) for each in fixtures))
    return {"finding": finding, "problem": next(problems, "")}


def amend(report: Path, framework: Framework, ids: list[str]) -> None:
    preload(framework)
    content = json.loads(report.read_text())
    for patch in REGISTRY.patches(framework):
        if patch.id in ids and not content["patches"][patch.id]["problem"]:
            content["patches"][patch.id] = check(framework, patch)
    report.write_text(json.dumps(content))


if __name__ == "__main__":
    frameworks = {framework.name: framework for framework in REGISTRY.frameworks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("report", type=Path)
    parser.add_argument("ids", nargs="+")
    options = parser.parse_args()
    amend(options.report, frameworks[options.framework], options.ids)
