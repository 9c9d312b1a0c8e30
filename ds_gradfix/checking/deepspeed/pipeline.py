"""Book the backward passes of a pipeline's stages, and fingerprint what crosses between them."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from ...registry import Edits, Original
from ...views.graph import accumulator_of
from ...views.layout.deepspeed import stage_in_phase
from ..audit.cuts import tensors_in
from ..hooks import Hooks, wrap_unaliased
from ..ledger import Ledger
from ..ledger.relay import EARLIER, LATER, is_followed
from ..loss.terms import Terms
from .divisions import Divisions, Node
from .loss import Loss, as_list, has_graph, wanted_weight


class PipelinePasses:
    """All stages book raw gradients. The last one learns their scale, and the judge applies it."""

    def __init__(self, engine: Any, ledger: Ledger) -> None:
        assert ledger.relay is not None
        self._engine, self._ledger, self._relay = engine, ledger, ledger.relay
        self._divisions, self._key = Divisions(ledger), object()
        self._in_schedule = self._in_pass = False
        self._accumulators: list[Node] = []  # held here, since a leaf tensor does not keep its node alive
        self._seeds: list[tuple[Node, int, torch.Tensor]] = []

    def install(self, hooks: Hooks, edits: Edits) -> None:
        self._divisions.install(edits)
        hooks.before_forward(self._engine.module, self._before_forward)
        hooks.after_forward(self._engine.module, self._after_forward)
        edits.wrap(self._engine, "_exec_schedule", self._run_schedule)
        wrap_unaliased(edits, DeepSpeedEngine, "backward", self._last_stage_backward)
        wrap_unaliased(edits, torch.autograd, "backward", self._earlier_stage_backward)
        self._ledger.produced.on_first_arrival = self._first_arrival

    def _run_schedule(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._ledger.doubts.allow_watching():
            return original(*args, **kwargs)
        with self._ledger.doubts:
            self._ledger.produced.follow_parameters()
        self._in_schedule = True
        try:
            return original(*args, **kwargs)
        except Exception:
            if self._ledger.produced.arrivals:
                self._ledger.doubts.add("a batch of the pipeline was cut short by an error")
            self._relay.reset()
            raise
        finally:
            self._in_schedule = False
            self._accumulators.clear()

    def _first_arrival(self) -> None:
        if not self._in_pass:
            self._ledger.doubts.add("a backward pass ran outside the pipeline's schedule")

    def _stage(self) -> int | None:
        """None where the model runs but does not train."""
        if not (self._in_schedule and torch.is_grad_enabled()):
            return None
        return stage_in_phase(self._engine, getattr(self._engine.module, "active_phase", 0))

    def _before_forward(self, module: Any, inputs: Any, kwargs: Any) -> None:
        stage, hooked = self._stage(), set()
        if not stage:
            return
        with self._ledger.doubts:
            for tensor in filter(is_followed, tensors_in(inputs)):
                stamp = self._relay.activation(stage - 1, LATER, tensor)
                if tensor.requires_grad and id(tensor) not in hooked:
                    hooked.add(id(tensor))
                    node, output = self._edge_of(tensor)
                    Hooks().before_node(node, functools.partial(self._sent, stage - 1, stamp, output))

    def _sent(self, boundary: int, stamp: torch.Tensor, output: int, gradients: Sequence[torch.Tensor | None]) -> None:
        with self._ledger.doubts:
            if self._in_pass and (gradient := gradients[output]) is not None:
                self._relay.gradient(boundary, LATER, stamp, gradient)

    def _after_forward(self, module: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        stage = self._stage()
        if stage is None or stage == self._relay.stages - 1:
            return
        with self._ledger.doubts:
            for tensor in filter(is_followed, tensors_in(outputs)):
                stamp = self._relay.activation(stage, EARLIER, tensor)
                if tensor.requires_grad:
                    node, output = self._edge_of(tensor)
                    node.metadata.setdefault(self._key, {})[output] = stage, stamp

    def _edge_of(self, tensor: torch.Tensor) -> tuple[Node, int]:
        if tensor.grad_fn is not None:
            return tensor.grad_fn, tensor.output_nr
        self._accumulators.append(accumulator_of(tensor))
        return self._accumulators[-1], 0

    def _last_stage_backward(self, original: Original, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if engine is not self._engine or self._in_pass or not self._in_schedule or not has_graph(loss):
            return original(engine, loss, *args, **kwargs)
        watched, wanted = Loss([loss]), wanted_weight(engine, original, args, kwargs)
        run = functools.partial(original, engine, watched.roots[0], *args, **kwargs)
        terms = None
        with self._ledger.doubts:
            terms = Terms(loss, round(1 / wanted), self._ledger.doubts)
        return self._run_pass(run, watched.roots, functools.partial(self._book_loss, watched, wanted, terms))

    def _earlier_stage_backward(
        self, original: Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        run = functools.partial(original, tensors, grad_tensors, *args, **kwargs)
        if self._in_pass or not self._in_schedule:
            return run()
        self._seeds.clear()
        with self._ledger.doubts:
            for root, gradient in zip(as_list(tensors), as_list(grad_tensors)):
                if root.requires_grad:
                    self._watch_seed(*self._edge_of(root), gradient)
        return self._run_pass(run, (), self._book_seeds)

    def _run_pass(self, run: Callable[[], Any], roots: Sequence[torch.Tensor], book: Callable[[], None]) -> Any:
        self._in_pass = True
        self._divisions.begin_pass(roots)
        try:
            result = run()
            with self._ledger.doubts:
                book()
            return result
        finally:
            self._in_pass = False
            self._divisions.end_pass()

    def _is_output(self, node: Node, output: int) -> bool:
        return output in node.metadata.get(self._key, ())

    def _watch_seed(self, root: Node, output: int, gradient: torch.Tensor | None) -> None:
        """A hook on an output would also see what other outputs pass back to it. So watch the edges that lead there."""
        if self._is_output(root, output):
            self._seeds += [] if gradient is None else [(root, output, gradient)]
            return
        nodes = [root]
        for node in nodes:
            edges = [(n, edge) for n, edge in enumerate(node.next_functions) if edge[0] is not None]
            arriving = [(n, edge) for n, edge in edges if self._is_output(*edge)]
            nodes += {edge[0] for _, edge in edges if not self._is_output(*edge)}.difference(nodes)
            if arriving:
                Hooks().after_node(node, functools.partial(self._note_seeds, arriving))

    def _note_seeds(self, arriving: Sequence[tuple[int, tuple[Node, int]]], gradients: Sequence[Any], _: Any) -> None:
        self._seeds += [(*edge, gradients[n]) for n, edge in arriving if gradients[n] is not None]

    def _book_seeds(self) -> None:
        while self._seeds:
            node, output, gradient = self._seeds.pop()
            boundary, stamp = node.metadata[self._key][output]
            self._relay.gradient(boundary, EARLIER, stamp, gradient, self._divisions.on_edge(node, output))
        self._ledger.produced.book()

    def _book_loss(self, loss: Loss, wanted: float, terms: Terms | None) -> None:
        ledger, received = self._ledger, loss.factor()
        if received is not None and terms is not None:
            ledger.passes.append(self._divisions.weights_of(terms, loss, wanted))
            common, shares = self._divisions.factors(loss.roots, right=wanted)
            ledger.note_loss(received * common, wanted, loss.roots[0].dtype)
            scale = wanted / ledger.layout.replicas / (received * common)
            if self._relay.scale is None:
                self._relay.scale = scale
            ledger.produced.book(scale / self._relay.scale, shares)
