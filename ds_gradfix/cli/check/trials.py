"""Set up one run of the user's command, in a throwaway view or in place, and clear up after it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Callable, Iterator, Sequence

import _ds_gradfix_boot
from _ds_gradfix_boot import TRIAL_FOLDER_IN_VIEW, TRIAL_VARIABLE, publishing, trial

from ...checking.options import CheckOptions
from ...errors import SettingsError
from ...throwaway import NoView, View
from ..run import with_site_hook
from .log import Log
from .outcome import TrialRun
from .processes import running
from .watch import Watcher

_BASH_HOOK = Path(__file__).resolve().with_name("outside_the_view.bash")
_WAYS_OUT = """Containers often forbid it. Nothing was run, and there are two ways out:
  Check inside the real job:  DS_GRADFIX=1 YOUR COMMAND
  Run it once on your real files, and stop after the checked steps:  ds-gradfix check --in-place -- YOUR COMMAND"""


class Trials:
    def __init__(self, command: Sequence[str], check: CheckOptions, timeout: float | None, in_place: bool) -> None:
        self._command, self._check, self._timeout = command, check, timeout
        try:
            self._view = None if in_place else View(command)
        except NoView as error:
            raise SettingsError(f"this system allows no throwaway view of your files: {error}.\n{_WAYS_OUT}") from None

    def run(self, name: str) -> TrialRun:
        run, view = TrialRun(name), self._view
        with tempfile.NamedTemporaryFile(prefix=f"ds_gradfix-{name}-", suffix=".log", delete=False) as file:
            try:
                with self._folder(patched=name == "patched") as folder, open(file.name, "ab") as output:
                    watcher = Watcher(
                        run, folder, Log(file, view.causes_of_errors() if view else {}), self._check.steps
                    )
                    watcher.tell(
                        f"started in a view that keeps its writes in {view.room}" if view else "started in place"
                    )
                    with running(self._command, self._environment(folder), output, self._surroundings(folder)) as job:
                        watcher.watch(job, self._timeout)
                run.log = None if run.went_well else file.name
            finally:
                if run.log is None:
                    Path(file.name).unlink(missing_ok=True)
        return run

    @contextlib.contextmanager
    def _folder(self, patched: bool) -> Iterator[Path]:
        """The folder that the ranks report to. With --in-place it is in the working folder, which hosts often share."""
        parent = os.getcwd() if self._view is None and os.access(".", os.W_OK) else None
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".ds_gradfix-trial-", dir=parent)))
            order = stack.enter_context(open(folder / trial.ORDER, "w"))
            json.dump({"patched": patched, **self._check._asdict()}, order)
            order.flush()
            if self._view is None:
                try:
                    fcntl.lockf(order, fcntl.LOCK_EX)
                except OSError as error:
                    raise SettingsError(f"--in-place needs to lock a file in {folder.parent}: {error}") from None
            yield folder

    def _environment(self, folder: Path) -> dict[str, str]:
        """Launchers pass values through a shell, so ours have no quotes or spaces."""
        environment = with_site_hook(os.environ)
        if self._view is None:
            return {**environment, TRIAL_VARIABLE: trial.IN_PLACE + os.fsencode(folder).hex()}
        publishing.turn_off_trackers(environment)
        environment.setdefault("DS_GRADFIX_USERS_BASH_ENV", environment.get("BASH_ENV", ""))
        return {**environment, TRIAL_VARIABLE: trial.IN_VIEW, "BASH_ENV": str(_BASH_HOOK)}

    @contextlib.contextmanager
    def _surroundings(self, folder: Path) -> Iterator[Callable[[], None] | None]:
        """Entered by the keeper, which clears up even if this process is killed."""
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            shared = {TRIAL_FOLDER_IN_VIEW: str(folder)}
            yield stack.enter_context(self._view.fresh(shared, _start_up_file())) if self._view else None


def _start_up_file() -> dict[str, str]:
    """For an install that is found only through PYTHONPATH, which a launch script may assign."""
    packages = os.path.realpath(sysconfig.get_path("purelib"))
    if _ds_gradfix_boot.started_by_pth or not os.path.isdir(packages):
        return {}
    install_root = Path(_ds_gradfix_boot.__file__).resolve().parents[1]
    return {f"{packages}/ds_gradfix.pth": f"{install_root}\nimport _ds_gradfix_boot; _ds_gradfix_boot.start()\n"}
