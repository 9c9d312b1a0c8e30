"""Run your own command for a few steps, stock and then patched, and tell whether its gradients are right."""

from __future__ import annotations

import argparse
import json
import signal

from ...checking.options import ACCEPTABLE, CheckOptions
from ...checking.report import MATCH, MISMATCH
from ...errors import SettingsError
from ..run import command_in

RUNS = ("stock", "patched")
_EXIT_CODES = {MATCH: 0, MISMATCH: 1}
_NOT_JUDGED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=RUNS, help="make only this run")
    parser.add_argument("--steps", type=int, default=CheckOptions().steps, help="optimizer steps to check (default: 3)")
    parser.add_argument(
        "--deep", action="store_true", help="also prove the model's own backward pass, in the first step"
    )
    parser.add_argument(
        "--accept", choices=ACCEPTABLE, action="append", default=[], help="a mismatch that is meant; may be repeated"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="end a run that takes longer (default: never)")
    parser.add_argument(
        "--in-place", action="store_true", help="make one run, on your real files, in place of two in a throwaway view"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as `-- deepspeed train.py --epochs 3`")


def main(options: argparse.Namespace) -> int:
    from .report import as_json, as_text
    from .trials import Trials

    command = command_in(options, "ds-gradfix check -- deepspeed train.py")
    for flag, value in (("--steps", options.steps), ("--timeout", options.timeout)):
        if value is not None and not value > 0:
            raise SettingsError(f"{flag} must be positive, not {value}")
    names = [options.only] if options.only else ["patched"] if options.in_place else RUNS
    endings = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]  # `nohup`
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        check = CheckOptions(options.steps, accept=tuple(options.accept), deep=options.deep)
        trials = Trials(command, check, options.timeout, options.in_place)
        runs = [trials.run(name) for name in names]
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    exit_code = _EXIT_CODES.get(runs[-1].verdict, _NOT_JUDGED)
    print(json.dumps(as_json(runs, exit_code), indent=2) if options.json else as_text(runs))
    return exit_code
