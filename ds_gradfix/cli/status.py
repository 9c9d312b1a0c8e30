"""Import the installed frameworks and show the states of their patches."""

from __future__ import annotations

import argparse
import importlib
import json
from typing import Sequence

from .. import activation
from ..registry import PatchStatus, State
from ..verify.fixture import is_installed
from .output import output_discarded, paragraph, table

MAX_LINES = 23  # one screen, with the prompt
_USUAL = (State.APPLIED, State.NOT_NEEDED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="one row for each patch")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    broken = {}
    with output_discarded():
        for framework in activation.REGISTRY.frameworks:
            try:
                if is_installed(framework.module):
                    importlib.import_module(framework.module)
            except Exception as error:
                broken[framework.name] = f"importing {framework.module} raised {type(error).__name__}: {error}"
    rows = [
        row._replace(reason=broken.get(row.framework, row.reason)) if row.state is State.PENDING else row
        for row in activation.status()
    ]
    if options.json:
        print(json.dumps({"patches": [row._asdict() for row in rows]}, indent=2))
    elif options.all:
        print(table([("PATCH", "STATE", "REASON"), *((row.id, row.state.value, row.reason) for row in rows)]))
    else:
        installed = [row for row in rows if row.version or row.framework in broken or row.state is not State.PENDING]
        print(grouped(installed))
    return 0


def grouped(rows: Sequence[PatchStatus]) -> str:
    """A row for each framework, and then the patches that are neither applied nor needless, by their reason."""
    summary = [("FRAMEWORK", "RELEASE", "PATCHES")]
    for framework in activation.REGISTRY.frameworks:
        own = [row for row in rows if row.framework == framework.name]
        counts = {state: sum(row.state is state for row in own) for state in State}
        states = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        summary.append((framework.name, (own[0].version or "unknown") if own else "not installed", states))
    groups: dict[str, list[str]] = {}
    for row in sorted(rows, key=lambda row: row.state is State.DISABLED):
        if row.state not in _USUAL:
            groups.setdefault(f"{row.state}: {row.reason}", []).append(row.id)
    lines = [*table(summary).splitlines(), ""]
    for shown, (reason, ids) in enumerate(groups.items()):
        group = [*paragraph(reason, max_lines=2), *paragraph(", ".join(ids), indent=2, max_lines=2)]
        if len(lines) + len(group) + 2 > MAX_LINES:
            lines.append(f"and {sum(map(len, list(groups.values())[shown:]))} more that are not applied")
            break
        lines += group
    return "\n".join([*lines, "These are the states with the plugin turned on. --all lists every patch."])
