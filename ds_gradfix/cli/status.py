"""Import the installed frameworks and show the state of each patch."""

from __future__ import annotations

import argparse
import importlib
import json

from .. import activation
from ..registry import State
from ..verify.fixture import is_installed
from .output import stdout_to_stderr, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    broken = {}
    with stdout_to_stderr():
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
    else:
        print(table([("PATCH", "STATE", "REASON"), *((row.id, row.state.value, row.reason) for row in rows)]))
    return 0
