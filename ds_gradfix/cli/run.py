"""Run a script or a launcher with the patches on in every Python process that it starts."""

from __future__ import annotations

import argparse
import os
import sys

import _ds_gradfix_boot

from ..errors import SettingsError

SITE_HOOK = os.path.join(os.path.dirname(_ds_gradfix_boot.__file__), "site_hook")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as `train.py` or `deepspeed train.py`")


def main(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise SettingsError("run needs a command, as in: ds-gradfix run deepspeed train.py")
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    search_path = os.pathsep.join(filter(None, [SITE_HOOK, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "DS_GRADFIX": os.environ.get("DS_GRADFIX") or "1", "PYTHONPATH": search_path}
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise SettingsError(f"cannot run {command[0]!r}: {error.strerror}") from None
