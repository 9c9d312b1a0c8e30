"""Write patches/README.md, the catalogue's index, from the registry and the pages."""

from __future__ import annotations

import re
from pathlib import Path

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Patch

PAGES = Path(__file__).resolve().parent.parent / "patches"
INTRODUCTION = """\
# The patches

<!-- Written by `python ci/catalogue.py`. -->

A **silent** fault gives wrong weights and no error. To find a patch by what went wrong, see
[error messages](#error-messages). [Supported releases](../docs/support.md) shows where each has been run.
"""


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def _link(patch: Patch) -> str:
    return f"[{patch.id}]({patch.id}.md)"


def error_messages(patch: Patch) -> list[str]:
    """The lines of the code blocks under the page's Symptom heading."""
    symptom = (PAGES / f"{patch.id}.md").read_text().partition("## Symptom")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", symptom, re.S | re.M)
    return [line.strip() for language, block in blocks if not language for line in block.splitlines() if line.strip()]


def index() -> str:
    lines = [INTRODUCTION]
    for framework in REGISTRY.frameworks:
        lines += [f"## {framework.name}", "", "| Patch | Fault | Releases |", "|---|---|---|"]
        for patch in sorted(REGISTRY.patches(framework)):
            releases = f"`{_cell(patch.affected)}`" if patch.affected else "all"
            lines.append(f"| {_link(patch)} | {'**Silent:** ' * patch.silent}{_cell(patch.fault)} | {releases} |")
        lines.append("")
    lines += ["## Error messages", "", "| Message | Patch |", "|---|---|"]
    patches_by_message: dict[str, list[str]] = {}
    for _, patch in REGISTRY.all_patches():
        for message in error_messages(patch):
            patches_by_message.setdefault(message, []).append(_link(patch))
    lines += [f"| `` {_cell(text)} `` | {', '.join(links)} |" for text, links in sorted(patches_by_message.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (PAGES / "README.md").write_text(index())
