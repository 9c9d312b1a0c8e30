"""Turn the matrix's reports into the support table."""

from __future__ import annotations

import itertools
from typing import Any

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry.releases import release_of

INTRODUCTION = """\
# Supported releases

<!-- Written by `python ci/matrix.py --write`. -->

Stock is the framework without the plugin.
Every release below was installed and run on CPU ranks with gloo. Where a patch is declared, stock fails its fixture,
so does a run with only that patch off, and the patched run matches single-process PyTorch. Elsewhere the fixture
passes with the patch off. "Not run" means that the release, or its CPU support, lacks what the fixture needs.
A range stands for all the releases in it that were run. Where another fault hides a patch's own on stock, its page
says so, and only the other two runs are made. A race between streams is run on [the emulated device](emulator.md),
which is a stand-in and no GPU; there, to fail is to show the race. It is run only at the edges of such ranges.
"""
FINDINGS = ("mended", "absent", "not run")


def _release(report: dict[str, Any]) -> str:
    """Without the local part: Megatron-Core puts the working directory's git commit there."""
    return str(release_of(report["version"]))


def _spans(reports: list[dict[str, Any]], patch_id: str, finding: str) -> str:
    spans = []
    for found, run in itertools.groupby(reports, lambda report: report["patches"][patch_id]["finding"]):
        versions = [_release(report) for report in run]
        if found == finding:
            spans.append(versions[0] if len(versions) == 1 else f"{versions[0]} to {versions[-1]}")
    return ", ".join(spans) or "-"


def support_page(reports_by_section: dict[tuple[str, str], list[dict[str, Any]]]) -> str:
    """The keys are (framework, remark), and each list is in the order of release."""
    lines = [INTRODUCTION]
    for (name, remark), reports in reports_by_section.items():
        lines += [f"## {name}{remark and ', ' + remark}", ""]
        for (python, torch), run in itertools.groupby(reports, lambda report: (report["python"], report["torch"])):
            lines += [f"On Python {python} with torch {torch}: {', '.join(map(_release, run))}.", ""]
        lines += ["| Patch | Stock fails, patched is right | Fault absent | Not run |", "|---|---|---|---|"]
        for patch in sorted(patch for owner, patch in REGISTRY.all_patches() if owner.name == name and patch.mends):
            cells = " | ".join(_spans(reports, patch.id, finding) for finding in FINDINGS)
            lines.append(f"| [{patch.id}](../patches/{patch.id}.md) | {cells} |")
        lines.append("")
    return "\n".join(lines)
