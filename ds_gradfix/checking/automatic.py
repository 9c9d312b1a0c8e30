"""Start checks for scripts that do not call `check`: by the config flag, or by DS_GRADFIX_CHECK."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Mapping

from ..registry import Edits
from ..views.wrappers import only_infers
from .config_flag import after_next_engine
from .options import CheckOptions, from_environment

if TYPE_CHECKING:
    from .job import Job
    from .session import Check

listeners: list[Callable[[Check, Job], None]] = []  # each gets a view of the job that is its own
_edits = Edits()


def check_next_engine(options_in: Callable[[Mapping[str, Any]], CheckOptions | None]) -> None:
    after_next_engine(_edits, lambda engine, config: _start(engine, None, options_in(config)))


def follow_variable(model: Any, optimizer: Any = None) -> None:
    _start(model, optimizer, from_environment())


def _start(model: Any, optimizer: Any, options: CheckOptions | None) -> None:
    if options is None or (optimizer is None and only_infers(model)):
        return
    from .start import is_running, job_of, start

    if not is_running(model, optimizer):
        check = start(model, optimizer, options)
        for listener in listeners:
            listener(check, job_of(model, optimizer))
