"""Write patches/README.md, the catalogue's index, from the registry and the pages."""

from __future__ import annotations

import re
from pathlib import Path

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Patch
from ds_gradfix.registry.chains import declared_handlers

PAGES = Path(__file__).resolve().parent.parent / "patches"
INTRODUCTION = """\
# The patches

<!-- Written by `python ci/catalogue.py`. -->

A **silent** fault gives wrong weights and no error. **Stock** is the framework without the plugin. To find a
patch by what went wrong, see [error messages](#error-messages).
[The seams](#seams) show every upstream function that is wrapped.
[Supported releases](../docs/support.md) shows where each patch has been run.
"""
SEAMS = """\
## Seams

Each function gets one wrapper, and only while one of its handlers is applied. A name in italics stands for handlers
that several patches share.
"""
KINDS = {  # by `mends` and `silent`
    (True, True): "**Silent:** ",
    (True, False): "",
    (False, True): "Warning only: ",
    (False, False): "Speed only: ",
}


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def _link(patch: Patch) -> str:
    return f"[{patch.id}]({patch.id}.md)"


def error_messages(patch: Patch) -> list[str]:
    """The lines of the code blocks under the page's Symptom heading."""
    symptom = (PAGES / f"{patch.id}.md").read_text().partition("## Symptom")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", symptom, re.S | re.M)
    return [line.strip() for language, block in blocks if not language for line in block.splitlines() if line.strip()]


def _faults() -> list[str]:
    lines = []
    for framework in REGISTRY.frameworks:
        lines += [f"## {framework.name}", "", "| Patch | Fault | Releases |", "|---|---|---|"]
        for patch in sorted(REGISTRY.patches(framework)):
            releases = f"`{_cell(patch.affected)}`" if patch.affected else "all"
            kind = KINDS[patch.mends, patch.silent]
            lines.append(f"| {_link(patch)} | {kind}{_cell(patch.fault)} | {releases} |")
        lines.append("")
    return lines


def _seams() -> list[str]:
    patches = [patch for _, patch in REGISTRY.all_patches()]
    links = {patch.id: _link(patch) for patch in patches}
    lines = [SEAMS, "| Module | Function | Handlers, outermost first |", "|---|---|---|"]
    for path, ids in sorted((seam.path, ids) for seam, ids in declared_handlers(patches).items()):
        module, _, function = path.partition(":")
        lines.append(f"| `{module}` | `{function}` | {', '.join(links.get(name, f'*{name}*') for name in ids)} |")
    return [*lines, ""]


def _errors() -> list[str]:
    lines = ["## Error messages", "", "| Message | Patch |", "|---|---|"]
    patches_by_message: dict[str, list[str]] = {}
    for _, patch in REGISTRY.all_patches():
        for message in error_messages(patch):
            patches_by_message.setdefault(message, []).append(_link(patch))
    lines += [f"| `` {_cell(text)} `` | {', '.join(links)} |" for text, links in sorted(patches_by_message.items())]
    return [*lines, ""]


def index() -> str:
    return "\n".join([INTRODUCTION, *_faults(), *_errors(), *_seams()])


if __name__ == "__main__":
    (PAGES / "README.md").write_text(index())
