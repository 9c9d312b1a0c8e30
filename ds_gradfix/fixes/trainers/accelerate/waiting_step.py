"""Hold back the update that `accelerator.backward` asks of DeepSpeed's engine, until the script asks for it too."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from ....registry import Edits
from ....views.engine import Engine
from ....views.trainers import EngineWrapper
from ...deepspeed.norms.requests import Limit, configured_limit

# Scripts that were written for DeepSpeed may never call `optimizer.step()`. On stock these calls see the new weights.
_OF_ENGINE = (
    "forward",
    "backward",
    "step",
    "zero_grad",
    "save_checkpoint",
    "load_checkpoint",
    "get_global_grad_norm",
    "destroy",
)
_OF_MODEL = ("forward", "state_dict", "zero_grad")


class WaitingStep:
    """One for each engine. It refers to the engine only while a step waits."""

    def __init__(self, on_change: Callable[[str], object]) -> None:
        self._engine: Engine | None = None
        self._guards = Edits()
        self.may_wait = True  # until the script has shown that it does not ask for its steps
        self.was_taken_early = False  # the last one, before the script asked
        self.last_limit: float | None = None  # that it has asked for, which then counts for such a step
        self._on_change = on_change

    @property
    def is_waiting(self) -> bool:
        return self._engine is not None

    def hold(self, engine: Engine) -> None:
        self.was_taken_early = False
        if not engine.is_gradient_accumulation_boundary():
            engine.step()
        elif not self.may_wait:
            self.was_taken_early = True
            self._step(engine, self.last_limit)
        else:
            self._engine = engine
            for owner, names in ((engine, _OF_ENGINE), (engine.module, _OF_MODEL)):
                for name in names:
                    self._guards.set(owner, name, functools.partial(self._take_before, owner, name))

    def _take_before(self, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        self.may_wait, self.was_taken_early = False, True
        self.take(self.last_limit)
        return getattr(owner, name)(*args, **kwargs)

    def take(self, max_norm: float | None = None) -> None:
        engine, self._engine = self._engine, None
        self._guards.undo()
        if engine is not None:
            self.last_limit = max_norm
            self._step(engine, max_norm)

    def _step(self, engine: Engine, max_norm: float | None) -> None:
        if max_norm is None or max_norm == configured_limit(engine):
            engine.step()
            return
        limit = Limit(engine, max_norm)
        try:
            engine.step()
        finally:
            limit.end()
        if limit.has_mattered(engine):
            self._on_change(f"{limit.description}, as the script's clip_grad_norm_ or max_grad_norm asks")


class _EngineThatWaits:
    def __init__(self, engine: Engine, step: WaitingStep) -> None:
        self._engine, self.step = engine, functools.partial(step.hold, engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


@contextlib.contextmanager
def holding_the_step(wrapper: EngineWrapper, step: WaitingStep) -> Iterator[None]:
    engine = wrapper.engine
    vars(wrapper)["engine"] = _EngineThatWaits(engine, step)
    try:
        yield
    finally:
        wrapper.engine = engine
