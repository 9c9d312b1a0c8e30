"""Book each backward pass that reaches an engine without a pipeline, however it was started."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from typing import Any, Iterator

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ...registry import Edits, Original
from ...views.graph import is_in_a_pass
from ..hooks import Hooks, wrap_unaliased
from ..ledger import Ledger
from ..loss.terms import Terms
from .divisions import Divisions
from .loss import Loss, as_list, has_graph, wanted_weight
from .script import Script


class EnginePasses:
    """Wraps `backward` of all engines, since another engine's pass may reach this one's parameters, as in a GAN."""

    def __init__(self, engine: Any, ledger: Ledger, script: Script) -> None:
        self._engine, self._ledger, self._script = engine, ledger, script
        self._divisions = Divisions(ledger)
        self._thread: int | None = None  # the id of the thread that is in a pass
        self._may_have_unseen_hooks = True
        self._has_new_forward = False
        self._loss_scales: dict[tuple[int, int], float] = {}

    def install(self, hooks: Hooks, edits: Edits) -> None:
        self._divisions.install(edits)
        self._ledger.produced.on_first_arrival = self._first_arrival
        for module in (self._engine, self._engine.module):  # both, since a hook on a compiled module is silent
            hooks.before_forward(module, self._before_forward)
        wrap_unaliased(edits, DeepSpeedEngine, "backward", self._engine_backward)
        wrap_unaliased(edits, torch.autograd, "backward", self._direct_backward)
        if hasattr(DeepSpeedEngine, "scale"):
            wrap_unaliased(edits, DeepSpeedEngine, "scale", self._scale)

    def _before_forward(self, *_: Any) -> None:
        self._may_have_unseen_hooks = False
        self._has_new_forward |= torch.is_grad_enabled() and not is_in_a_pass()

    def _first_arrival(self) -> None:
        if self._thread is None:
            self._ledger.doubts.add("a backward pass was started in a way that the check does not follow")
        elif self._may_have_unseen_hooks and self._divisions.exist and self._engine.gradient_accumulation_steps() > 1:
            self._ledger.doubts.add("a forward pass ran before the check began, or did not call the model")
        self._may_have_unseen_hooks = False

    def _is_nested(self) -> bool:
        if self._thread not in (None, threading.get_ident()) and not is_in_a_pass():
            self._ledger.doubts.add("backward passes run on several threads at once")
        return self._thread is not None

    def _engine_backward(self, original: Original, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_nested() or not has_graph(loss) or not self._ledger.doubts.allow_watching():
            return original(engine, loss, *args, **kwargs)
        watched = Loss([loss])
        with self._pass(watched, wanted_weight(engine, original, args, kwargs), engine):
            return original(engine, watched.roots[0], *args, **kwargs)

    def _direct_backward(
        self, original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        engine, roots = self._engine, as_list(tensors)
        is_ours_to_weigh = not self._is_nested() and not getattr(engine, "_running_engine_backward", False)
        if not (is_ours_to_weigh and roots and all(map(has_graph, roots)) and self._ledger.doubts.allow_watching()):
            return original(tensors, grad_tensors, *args, **kwargs)
        # Only where DeepSpeed supports the call does it promise to divide. Elsewhere this is plain PyTorch.
        divides = getattr(engine, "_support_torch_style_backward", False)
        watched = Loss(roots, (as_list(grad_tensors) or [None])[0])
        with self._pass(watched, 1 / engine.gradient_accumulation_steps() if divides else 1.0):
            return original(watched.roots, grad_tensors, *args, **kwargs)

    def _scale(self, original: Original, engine: Any, loss: Any) -> Any:
        """The script may go on computing with the result, so the loss scale is one more factor in the graph."""
        scaled = original(engine, loss)
        with self._ledger.doubts:
            if scaled is not loss:
                key = id(engine), engine.global_steps
                if key not in self._loss_scales:
                    one = torch.ones((), dtype=torch.float32, device=loss.device, requires_grad=True)
                    self._loss_scales = {key: original(engine, one * 1).item()}
                self._divisions.mark_constant(scaled, self._loss_scales[key])
        return scaled

    @contextlib.contextmanager
    def _pass(self, loss: Loss, wanted: float, engine: Any = None) -> Iterator[None]:
        terms = None
        with self._script.waiting():
            with self._ledger.doubts:
                self._script.before_pass()
                self._ledger.produced.book()  # what arrived unseen has been doubted, and is not this pass's
                self._ledger.produced.follow_parameters()
                self._divisions.begin_pass(loss.roots)
                terms = Terms(loss.roots[0], round(1 / wanted), self._ledger.doubts)
            self._thread = threading.get_ident()
            try:
                yield
            finally:  # PyTorch keeps what a failed pass has delivered
                self._thread = None
                with self._ledger.doubts:
                    self._book(loss, wanted, terms, engine)
                self._divisions.end_pass()

    def _book(self, loss: Loss, wanted: float, terms: Terms | None, engine: Any) -> None:
        ledger, received = self._ledger, loss.factor()
        is_own = engine is self._engine or (engine is None and bool(ledger.produced.pending))
        if received is not None and terms is not None and is_own:
            ledger.passes.append(self._divisions.weights_of(terms, loss, wanted))
        if received is not None and ledger.produced.pending:
            common, shares = self._divisions.factors(loss.roots, right=wanted)
            received = received.to(ledger.layout.device) * common
            ledger.note_loss(received, wanted, loss.roots[0].dtype)
            ledger.produced.book(wanted / ledger.layout.replicas / received, shares)
        if is_own:
            is_a_micro_batch, self._has_new_forward = self._has_new_forward and wanted < 1, False
            self._script.after_pass(engine is self._engine, is_a_micro_batch and _calls_so_far())


def _calls_so_far() -> tuple[object, ...]:
    """Equal for the turns of a loop, and not for two lines that each run a pass."""
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
