"""Follow what the script does to an engine's gradients between the engine's own calls."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterable, Iterator

import torch

from ...registry import Edits, Original
from ...views.clear_watch import ClearWatch
from ...views.layout.deepspeed_masters import Optimizers
from ...views.wrappers import wrapper_of
from ..hooks import weakly
from ..judging.evidence import roundoff_of
from ..ledger import Ledger
from ..ledger.stored import Stored
from ..ledger.tripwire import Tripwire

_STAGE3_SETTERS = ("set_fp32_grad_for_param", "set_local_grad_for_param")


class Script:
    def __init__(self, engine: Any, optimizers: Optimizers, ledger: Ledger) -> None:
        self._engine, self._optimizers, self._ledger = engine, optimizers, ledger
        roundoff = roundoff_of(ledger.dtypes)
        # In fp16 a script that clips by hand would measure scaled gradients, and PyTorch's would not.
        self._stored = Stored(ledger.samples, ledger.produced, roundoff, follows_clipping=not engine.fp16_enabled())
        self._tripwire = Tripwire(self._sums, ledger.layout.device)
        self._sites: list[object] = []  # of this micro-batch's passes
        self._depth = 0
        self._watch: ClearWatch | None = None
        self._is_installed = False
        self._may_have_cleared = False  # the script has read an emptied `.grad` since the last pass

    def install(self, edits: Edits, at_step_start: bool) -> None:
        engine, parameters = self._engine, self._ledger.samples.parameters
        if not at_step_start and self._is_in_mid_step():
            self._ledger.doubts.add("the check was started in the middle of a step")
        self._is_installed = True
        edits.on_undo(self._uninstall)
        self._leave()
        edits.wrap(engine, "step", self._step)
        edits.wrap(engine, "allreduce_gradients", self._engines_call)
        if self._optimizers.is_wrapped:  # some wrappers clear in ways that the watch takes for their own business
            edits.wrap(engine.optimizer, "zero_grad", self._clear_all)
        setters = [(engine.optimizer, name) for name in _STAGE3_SETTERS] + [(p, "set_full_hp_grad") for p in parameters]
        set_gradient = weakly(edits, self._set_gradient)
        for owner, name in setters:
            if hasattr(owner, name):
                edits.set(owner, name, functools.partial(set_gradient, getattr(owner, name)))

    def _uninstall(self) -> None:
        self._is_installed = False
        if self._watch is not None:
            self._watch.close()

    def _sums(self) -> Iterable[torch.Tensor]:
        wrapper = wrapper_of(self._engine.optimizer)
        return wrapper.sums(set(wrapper.parameters()))

    def _is_in_mid_step(self) -> bool:
        engine, stored = self._engine, self._stored.read()
        is_boundary = engine._is_gradient_accumulation_boundary  # None unless the script decides
        counted = is_boundary is None and engine.micro_steps % engine.gradient_accumulation_steps()
        return bool(counted or is_boundary is False or (stored is not None and stored.any()))

    @contextlib.contextmanager
    def waiting(self, touches: bool = True) -> Iterator[None]:
        """While the script waits for a call, whatever happens to the gradients is the framework's doing."""
        if not self._depth:
            with self._ledger.doubts:
                self._come_back()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                with self._ledger.doubts:
                    self._leave(touches)

    def _leave(self, touched: bool = True) -> None:
        if self._is_installed:
            self._stored.leave(touched)
            self._watch = ClearWatch(self._optimizers.inner[0])

    def _come_back(self) -> None:
        watch, self._watch, samples = self._watch, None, self._ledger.samples
        if watch is None:
            return
        watch.close()
        self._ledger.touched |= self._tripwire.is_tripped()
        cleared = samples.index_of.keys() if watch.cleared_all else watch.cleared & samples.index_of.keys()
        self._may_have_cleared |= bool((watch.found_absent.keys() & samples.index_of.keys()) - cleared)
        if cleared and self._ledger.produced.arrivals:
            self._ledger.produced.drop(samples.spread([id(each) in cleared for each in samples.parameters]) > 0)
        if (edited := self._stored.come_back(touched=bool(cleared or watch.found_present))) is not None:
            self._ledger.edited |= edited

    def before_pass(self) -> None:
        produced, engine = self._ledger.produced, self._engine
        is_emptied = engine.zero_optimization_stage() > (0 if engine.is_gradient_accumulation_boundary() else 1)
        if self._may_have_cleared and produced.has_open and is_emptied:
            self._ledger.doubts.add("the script reads .grad between two backward passes, and may mean to clear it")
        self._may_have_cleared = False

    def after_pass(self, is_engines_call: bool, site: object) -> None:
        """`site` is where the script called, if the engine divides this pass and it had a forward pass of its own."""
        engine = self._engine
        self._sites.append(site)
        if self._ledger.may_stop and engine.is_gradient_accumulation_boundary():
            self._tripwire.set()
            self._ledger.touched |= not engine.enable_backward_allreduce or getattr(
                engine, "inside_no_sync_ctxt", False
            )
        by_hand = engine._is_gradient_accumulation_boundary
        has_steps = getattr(engine, "managed_gradient_accumulation", lambda: True)() if by_hand is None else by_hand
        if is_engines_call and not has_steps:  # no `step` will mark the end of this micro-batch
            self._ledger.produced.commit()

    def _engines_call(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self.waiting():
            return original(*args, **kwargs)

    def _step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        sites, self._sites = self._sites, []
        is_counted = self._engine._is_gradient_accumulation_boundary is None
        self._ledger.repeats.append(len(sites) if is_counted and len(set(sites)) == 1 and sites[0] else 0)
        with self.waiting(touches=self._engine.is_gradient_accumulation_boundary()):
            result = original(*args, **kwargs)
        self._ledger.produced.commit()
        return result

    def _clear_all(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._watch is not None:
            self._watch.cleared_all = True
        return self._engines_call(original, *args, **kwargs)

    def _set_gradient(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._ledger.doubts.add("the script sets gradients itself, with safe_set_full_grad or safe_set_local_grad")
        return original(*args, **kwargs)
