"""Start a check or an audit for a script that calls neither: by the config flag, or by DS_GRADFIX_CHECK."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Mapping

from ..registry import Edits
from ..views.wrappers import only_infers
from .audit import audit
from .options import CheckOptions, from_environment

if TYPE_CHECKING:
    from .job import Job
    from .session import Check

listeners: list[Callable[[Check, Job], None]] = []  # told of each new check; each gets a `Job` of its own
_audit_edits, _check_edits = Edits(), Edits()


def _after_next_engine(edits: Edits, then: Callable[[Any, Mapping[str, Any]], object]) -> None:
    """Configs are also parsed for other purposes, so `then` gets the engine's own config, which has the last word."""
    from deepspeed.runtime.engine import DeepSpeedEngine

    def build(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        edits.undo()
        then(engine, engine._config._param_dict)

    edits.undo()  # and wrap afresh: leaving `zero.Init` puts back the constructors that it found on entry
    edits.wrap(DeepSpeedEngine, "__init__", build)


def audit_next_engine(asks_for_audit: Callable[[Mapping[str, Any]], bool]) -> None:
    _after_next_engine(_audit_edits, lambda engine, config: asks_for_audit(config) and audit(engine))


def check_next_engine(options_in: Callable[[Mapping[str, Any]], CheckOptions | None]) -> None:
    _after_next_engine(_check_edits, lambda engine, config: _start(engine, None, options_in(config)))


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
