"""Say which known faults a job is open to, and whether the plugin covers them. Imports no framework."""

from __future__ import annotations

import argparse
import json

from .described_job import described_by
from .diagnosis import diagnose
from .doctor_text import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job",
        nargs="*",
        metavar="CONFIG | -- COMMAND",
        help="a DeepSpeed config, or a file of accelerate, a trainer or gpt-neox; or, after --, the job's command",
    )
    parser.add_argument("--all", action="store_true", help="describe every fault that may apply")
    parser.add_argument("--require-covered", action="store_true", help="exit 0 if all that applies is covered, for CI")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    report = diagnose(described_by(options.job))
    print(json.dumps(report, indent=2) if options.json else as_text(report, options.all))
    return int(not report["covered"] if options.require_covered else bool(report["faults"]))
