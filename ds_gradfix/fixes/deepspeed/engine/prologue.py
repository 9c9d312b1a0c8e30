"""Run the engine's backward prologue before a backward pass, in place of once for each hooked forward pass."""

from __future__ import annotations

from typing import Any, Callable

from ....registry import Field, Handler, Original, Shared
from ....views.engine import Engine
from . import seams


class _Prologue:
    def __init__(self, engine: Engine) -> None:
        self.is_done = False  # for the pass that is running
        self.repeats_skipped = 0  # in that pass, or the last


def after_one_prologue(engine: Engine, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `backward`, during which the output hooks do not repeat the prologue."""
    prologue = _PROLOGUE.of(engine)
    if prologue.is_done:
        return backward(*args, **kwargs)
    engine._backward_prologue()
    prologue.is_done, prologue.repeats_skipped = True, 0
    # The caller ends this pass. A gradient's hook would queue a callback for that, which compiled autograd refuses.
    if (hooks := vars(engine.optimizer).get("_backward_hook_state")) is not None:
        hooks.post_backward_callback_queued = True
    try:
        return backward(*args, **kwargs)
    except BaseException:
        # DeepSpeed counts the passes that have begun, and would take the next one for a part of this one.
        getattr(engine.optimizer, "exit_backward", bool)()
        raise
    finally:
        prologue.is_done = False


def prologues_on_stock(engine: Engine) -> int:
    """How often the last pass would have run the prologue without this."""
    return _PROLOGUE.of(engine).repeats_skipped


def _unless_done(original: Original, engine: Engine) -> None:
    prologue = _PROLOGUE.of(engine)
    if prologue.is_done:
        prologue.repeats_skipped += 1
    else:
        original(engine)


SINGLE_PROLOGUE = Shared(
    id="single-prologue",
    probe=lambda: seams.PROLOGUE.expect(uses=["_running_engine_backward", "enter_backward"]),
    handlers=(Handler(seams.PROLOGUE, _unless_done),),
)
_PROLOGUE = Field(SINGLE_PROLOGUE.id, _Prologue)
