"""Run a script or a launcher with the patches on in every Python process that it starts."""

from __future__ import annotations

import argparse
import errno
import os
import sys
from typing import Mapping

import _ds_gradfix_boot

from ..errors import SettingsError

SITE_HOOK = os.path.join(os.path.dirname(_ds_gradfix_boot.__file__), "site_hook")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as `train.py` or `deepspeed train.py`")


def command_in(options: argparse.Namespace, example: str) -> list[str]:
    command: list[str] = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise SettingsError(f"{options.name} needs a command, as in: {example}")
    if not command[0].endswith(".py"):
        return command
    if not os.path.exists(command[0]):
        raise SettingsError(f"cannot run {command[0]!r}: {os.strerror(errno.ENOENT)}")
    return [sys.executable, *command]


def with_site_hook(environment: Mapping[str, str]) -> dict[str, str]:
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [SITE_HOOK, environment.get("PYTHONPATH")]))}


def main(options: argparse.Namespace) -> int:
    command = command_in(options, "ds-gradfix run deepspeed train.py")
    environment = {**with_site_hook(os.environ), "DS_GRADFIX": os.environ.get("DS_GRADFIX") or "1"}
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise SettingsError(f"cannot run {command[0]!r}: {error.strerror}") from None
