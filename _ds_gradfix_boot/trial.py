"""How a Python process learns that it is part of a trial, a run that `ds-gradfix check` makes, and how it answers.

The command and the processes share a folder. It holds the command's order, each rank's latest news, the errors that
ended processes, and the uploads that were left out. In the view the folder has a fixed path. With --in-place a variable
gives it, and counts only while the command holds a lock on the order: launchers save their variables for later jobs.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import mmap
import os
import sys
import time
from typing import Any, Callable

from . import TRIAL_FOLDER_IN_VIEW, TRIAL_VARIABLE, load, overrides, publishing
from .import_hook import when_imported

IN_VIEW, IN_PLACE = "view", "in-place-"  # the variable's values. The folder's path follows the second, in hex.
ORDER, NEWS, ERROR, UPLOAD = "ds_gradfix-order", "news-", "error-", "upload-"  # the files' names, or how they start
OUTSIDE_THE_VIEW = "ds_gradfix: this process is outside the view of the `ds-gradfix check` that started it"


class Membership:
    def __init__(self, folder: str) -> None:
        self._folder, self.has_engine = folder, False
        with open(os.path.join(folder, ORDER), "rb") as file:
            # The mapping shows the command that the trial has reached this process. Forks keep it, and `exec` does not.
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.order: dict[str, Any] = json.loads(self._mapping.read())

    def post(self, name: str, content: dict[str, Any]) -> None:
        draft = os.path.join(self._folder, f"draft-{name}-{os.getpid()}")
        with contextlib.suppress(FileNotFoundError):  # the command has ended, and a rank on another host is yet to
            with open(draft, "w") as file:
                json.dump(content, file)
            os.replace(draft, os.path.join(self._folder, name))

    def post_error(self, show: Callable[..., Any], *error: Any) -> None:
        """In the log it may be mixed with other ranks' errors, or missing: scripts send their output to files."""
        import traceback

        lines = "".join(traceback.format_exception(*error)).splitlines()
        headline = next(line for line in traceback.format_exception_only(*error[:2]) if not line.startswith(" "))
        facts = {"time": time.time(), "has_torch": "torch" in sys.modules, "has_engine": self.has_engine}
        self.post(f"{ERROR}{os.getpid()}", {"headline": headline.splitlines()[0], "lines": lines, **facts})
        show(*error)


membership: Membership | None = None


def join() -> None:
    """Called as Python starts, when `sys.path` may not be whole yet. So ds_gradfix itself is imported later."""
    global membership
    if membership is not None or not (folder := _folder_of_trial()):
        return
    membership = Membership(folder)
    order = membership.order
    options = [f"steps={order['steps']}", "raise=0", *(f"accept={kind}" for kind in order["accept"])]
    options += ["deep"] * order["deep"]
    overrides.update(DS_GRADFIX=str(int(order["patched"])), DS_GRADFIX_CHECK=",".join(options))
    sys.excepthook = functools.partial(membership.post_error, sys.excepthook)
    when_imported("torch", functools.partial(_follow_training, membership))
    if folder == TRIAL_FOLDER_IN_VIEW:
        publishing.turn_off(lambda name: membership.post(f"{UPLOAD}{name}", {}))


def _folder_of_trial() -> str:
    if os.path.isdir(TRIAL_FOLDER_IN_VIEW):
        return TRIAL_FOLDER_IN_VIEW
    value = os.environ.get(TRIAL_VARIABLE, "")
    if value == IN_VIEW:
        advice = f"It ends here, before it can write anything. If no check started it, unset {TRIAL_VARIABLE}."
        os.write(2, f"{OUTSIDE_THE_VIEW}. {advice}\n".encode())
        os._exit(1)
    folder = os.fsdecode(bytes.fromhex(value[len(IN_PLACE) :])) if value.startswith(IN_PLACE) else ""
    return folder if folder and _is_locked(os.path.join(folder, ORDER)) else ""


def _is_locked(path: str) -> bool:
    with contextlib.suppress(OSError), open(path) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _follow_training(member: Membership) -> None:
    load("ds_gradfix.checking.trial.rank").Rank(member).install()
