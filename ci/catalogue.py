"""Write the generated docs: the catalogue's index, the facts on each patch's page, and the faults with no patch."""

from __future__ import annotations

import re
from pathlib import Path

from catalogue_pages import ROOT, area_tests, cell, code_of, facts_table, fixtures_for, link, releases

from ds_gradfix.activation import REGISTRY
from ds_gradfix.cli.unpatched import UNPATCHED
from ds_gradfix.registry import Patch
from ds_gradfix.registry.chains import declared_handlers, in_order

PAGES = ROOT / "patches"
INTRODUCTION = """\
# The patches

<!-- Written by `python ci/catalogue.py`. -->

A **silent** fault gives wrong weights and no error. **Stock** is the framework without the plugin. To find a
patch by what went wrong, see [error messages](#error-messages).
[The seams](#seams) show every upstream function that is wrapped, and [the events](#events) who listens to a pass.
[Supported releases](../docs/support.md) shows where each patch has been run. [None has run on a GPU](../docs/gpus.md).
"""
SEAMS = """\
## Seams

Each function gets one wrapper, and only while one of its handlers is applied. A name in italics stands for handlers
that several patches share.
"""
EVENTS = """\
## Events

[The owner of the backward pass](../docs/architecture.md) tells of these, in this order.
"""
KINDS = {  # by `mends` and `silent`
    (True, True): "**Silent:** ",
    (True, False): "",
    (False, False): "Speed only: ",
}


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
        lines += [f"## {framework.name}", "", "| Patch | Fault | Releases | Source |", "|---|---|---|---|"]
        for patch in sorted(REGISTRY.patches(framework)):
            fixture = [link("fixture", path) for _, path in fixtures_for(framework, patch)[:1]]
            source = ", ".join([link("code", code_of(patch)), *fixture, link("tests", area_tests(patch))])
            fault = f"{KINDS[patch.mends, patch.silent]}{cell(patch.fault)}"
            lines.append(f"| {_link(patch)} | {fault} | {releases(patch.affected)} | {source} |")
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


def _events() -> list[str]:
    patches = {patch.id: patch for _, patch in REGISTRY.all_patches()}
    listeners = in_order({name: patch.listeners for name, patch in patches.items()})
    lines = [EVENTS, "| Event | Listeners |", "|---|---|"]
    for event in sorted(
        listeners, key=lambda each: (each.signature.__module__, each.signature.__code__.co_firstlineno)
    ):
        lines.append(
            f"| `{event.signature.__name__}` | {', '.join(_link(patches[name]) for name, _ in listeners[event])} |"
        )
    return [*lines, ""]


def _errors() -> list[str]:
    lines = ["## Error messages", "", "| Message | Patch |", "|---|---|"]
    patches_by_message: dict[str, list[str]] = {}
    for _, patch in REGISTRY.all_patches():
        for message in error_messages(patch):
            patches_by_message.setdefault(message, []).append(_link(patch))
    lines += [f"| `` {cell(text)} `` | {', '.join(links)} |" for text, links in sorted(patches_by_message.items())]
    return [*lines, ""]


def _unpatched() -> str:
    lines = ["| Fault | If | Releases | Way out |", "|---|---|---|---|"]
    for known in UNPATCHED:
        fault = KINDS[True, known.silent] + known.fault + "".join(f" ([report]({each}))" for each in known.upstream)
        affected = f"{known.framework.name} {releases(known.affected)}".replace(" all", ", all")
        lines.append(f"| {fault} | {known.only_if} | {affected} | {known.way_out} |")
    return "\n".join(lines)


def _with_generated_part(page: Path, text: str) -> str:
    before, _, rest = page.read_text().partition("<!-- generated -->\n")
    return f"{before}<!-- generated -->\n{text}\n{rest[rest.index('<!-- end -->') :]}"


def pages() -> dict[Path, str]:
    """Each with the text that it should have."""
    parts = {PAGES / f"{patch.id}.md": facts_table(framework, patch) for framework, patch in REGISTRY.all_patches()}
    parts[ROOT / "docs" / "limits.md"] = _unpatched()
    return {
        PAGES / "README.md": "\n".join([INTRODUCTION, *_faults(), *_errors(), *_seams(), *_events()]),
        **{page: _with_generated_part(page, f"\n{text}\n") for page, text in parts.items()},
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
