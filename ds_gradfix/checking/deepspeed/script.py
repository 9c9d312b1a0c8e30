"""Follow what the script does to an engine's gradients between the engine's own calls."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ...registry import Edits
from ...views.layout.deepspeed_masters import Optimizers
from ..judging.evidence import roundoff_of
from ..ledger import Ledger
from ..ledger.stored import Stored

Original = Callable[..., Any]
_STAGE3_SETTERS = ("set_fp32_grad_for_param", "set_local_grad_for_param")


class Script:
    def __init__(self, engine: Any, optimizers: Optimizers, ledger: Ledger) -> None:
        self._engine, self._optimizers, self._ledger = engine, optimizers, ledger
        roundoff = roundoff_of(ledger.dtypes)
        # In fp16 a script that clips by hand would measure scaled gradients, and PyTorch's would not.
        self._stored = Stored(ledger.samples, ledger.produced, roundoff, follows_clipping=not engine.fp16_enabled())
        self._depth = 0

    def install(self, edits: Edits, at_step_start: bool) -> None:
        engine, parameters = self._engine, self._ledger.samples.parameters
        if not at_step_start and self._is_in_mid_step():
            self._ledger.doubts.add("the check was started in the middle of a step")
        self._stored.leave()
        edits.wrap(engine, "step", self._step)
        edits.wrap(engine, "allreduce_gradients", self._engines_call)
        for owner in {id(each): each for each in (engine, engine.optimizer, *self._optimizers.inner)}.values():
            edits.wrap(owner, "zero_grad", self._clear_all)
        edits.wrap(torch.nn.Module, "zero_grad", self._clear_module)  # on an instance it would be copied and pickled
        setters = [(engine.optimizer, name) for name in _STAGE3_SETTERS] + [(p, "set_full_hp_grad") for p in parameters]
        for owner, name in setters:
            if hasattr(owner, name):
                edits.set(owner, name, functools.partial(self._set_gradient, getattr(owner, name)))

    def _is_in_mid_step(self) -> bool:
        engine, stored = self._engine, self._stored.read()
        is_boundary = engine._is_gradient_accumulation_boundary  # None unless the script decides
        counted = is_boundary is None and engine.micro_steps % engine.gradient_accumulation_steps()
        return bool(counted or is_boundary is False or (stored is not None and stored.any()))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """While the script waits for a call, whatever happens to the gradients is the framework's doing."""
        if not self._depth:
            with self._ledger.doubts:
                if (edited := self._stored.come_back()) is not None:
                    self._ledger.edited |= edited
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                with self._ledger.doubts:
                    self._stored.leave()

    def _engines_call(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self.waiting():
            return original(*args, **kwargs)

    def _step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """One that updates nothing touches no gradient, and one that does is entered through its own calls."""
        result = original(*args, **kwargs)
        self._ledger.produced.commit()
        return result

    def _clear_all(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._depth:
            self._ledger.produced.clear(self._ledger.samples.row() == 0)
        return self._engines_call(original, *args, **kwargs)

    def _clear_module(self, original: Original, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        samples = self._ledger.samples
        cleared = set() if self._depth else set(map(id, module.parameters())).intersection(samples.index_of)
        if not cleared:
            return original(module, *args, **kwargs)
        self._ledger.produced.clear(samples.spread([id(parameter) in cleared for parameter in samples.parameters]) > 0)
        return self._engines_call(original, module, *args, **kwargs)

    def _set_gradient(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._ledger.doubts.add("the script sets gradients itself, with safe_set_full_grad or safe_set_local_grad")
        return original(*args, **kwargs)
