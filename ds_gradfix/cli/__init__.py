"""The `ds-gradfix` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import Sequence

from .. import __version__
from ..errors import GradfixError
from . import check, doctor, run, status, verify

COMMANDS = {"status": status, "doctor": doctor, "verify": verify, "check": check, "run": run}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ds-gradfix", description="Correct gradients for distributed training.")
    parser.add_argument("--version", action="version", version=f"ds_gradfix {__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    try:
        code = int(COMMANDS[options.name].main(options))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # the reader has had enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    except GradfixError as error:
        print(f"ds-gradfix: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ds-gradfix: interrupted", file=sys.stderr)
        return 130
