"""Audit the engine that is built from a config with `"gradfix": {"audit": true}`."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from ..registry import Edits
from . import audit

_edits = Edits()


def audit_next_engine(asks_for_audit: Callable[[Mapping[str, Any]], bool]) -> None:
    """Configs are also parsed for other purposes, so the engine's own has the last word."""
    from deepspeed.runtime.engine import DeepSpeedEngine

    def build_and_audit(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        _edits.undo()
        if asks_for_audit(engine._config._param_dict):
            audit(engine)

    _edits.undo()  # and wrap afresh: leaving `zero.Init` puts back the constructors that it found on entry
    _edits.wrap(DeepSpeedEngine, "__init__", build_and_audit)
