"""Audit the engine that is built from a config with `"gradfix": {"audit": true}`."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from ..registry import Edits
from .audit import audit

_edits = Edits()


def after_next_engine(edits: Edits, then: Callable[[Any, Mapping[str, Any]], object]) -> None:
    """Configs are also parsed for other purposes, so `then` gets the engine's own, which has the last word."""
    from deepspeed.runtime.engine import DeepSpeedEngine

    def build(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        edits.undo()
        then(engine, engine._config._param_dict)

    edits.undo()  # and wrap afresh: leaving `zero.Init` puts back the constructors that it found on entry
    edits.wrap(DeepSpeedEngine, "__init__", build)


def audit_next_engine(asks_for_audit: Callable[[Mapping[str, Any]], bool]) -> None:
    after_next_engine(_edits, lambda engine, config: asks_for_audit(config) and audit(engine))
