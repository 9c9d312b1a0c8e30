"""Run the engine's backward prologue before a backward pass, in place of once for each hooked forward pass."""

from __future__ import annotations

from typing import Any, Callable

from deepspeed.runtime.engine import DeepSpeedEngine

from ...registry import Edits
from ...registry.shape import expect
from ._shared_edits import SharedEdits

_begun: set[Any] = set()


def after_one_prologue(engine: Any, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `backward`, during which the output hooks do not repeat the prologue."""
    if engine in _begun:
        return backward(*args, **kwargs)
    engine._backward_prologue()
    _begun.add(engine)
    try:
        return backward(*args, **kwargs)
    except BaseException:
        # DeepSpeed counts the passes that have begun, and would take the next one for a part of this one.
        getattr(engine.optimizer, "exit_backward", bool)()
        raise
    finally:
        _begun.discard(engine)


def _unless_begun(original: Callable[..., Any], engine: Any) -> Any:
    return None if engine in _begun else original(engine)


def _install(edits: Edits) -> None:
    expect(DeepSpeedEngine, "_backward_prologue", uses=["_running_engine_backward", "enter_backward"])
    edits.wrap(DeepSpeedEngine, "_backward_prologue", _unless_begun)


SINGLE_PROLOGUE = SharedEdits(_install)
