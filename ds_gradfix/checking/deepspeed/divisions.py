"""The factors that DeepSpeed puts on gradients inside the graph.

From 0.18.3 it divides by the accumulation steps in hooks on the model's outputs. A path from the loss to a parameter
may pass none of them, one, or several, so the graph has to be read to know what a gradient was multiplied by.
"""

from __future__ import annotations

import collections
import functools
import math
import sys
import weakref
from typing import Any, Callable, Collection, Iterator, NamedTuple, Sequence

import torch

from ...registry import Edits
from ...views.engine import engine_of
from ..hooks import Hooks, wrap_unaliased
from ..ledger import Ledger
from ..ledger.produced import Shares
from ..loss.terms import PassWeights, Terms
from .loss import Loss

Node = Any  # of autograd's graph
_LOSS_NODES = 32  # the script's own arithmetic on its losses lies this near the root


class _Mark:
    """Kept in a node's metadata, to say that the gradient of its `output` is multiplied by `factor`."""

    def __init__(self, output: int, factor: float = 1.0) -> None:
        self.output, self.factor = output, factor


class Factors(NamedTuple):
    common: float
    shares: Shares | None = None  # where the common factor does not hold for all


class Divisions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._key = ledger, object()
        self.exist = False  # whether this release divides in hooks at all
        self._fired: list[_Mark] = []
        self._flows: dict[Node, list[torch.Tensor]] = {}
        self._hooks = Hooks(ledger.doubts)
        self._in_pass = self._has_constants = self._may_fire = False
        self._query_error = 0.0

    def install(self, edits: Edits) -> None:
        manager = getattr(sys.modules["deepspeed.runtime.utils"], "OutputBackwardHookManager", None)
        if manager is not None:
            self.exist = True
            wrap_unaliased(edits, manager, "_make_backward_hook", self._make_hook)

    def _make_hook(self, original: Callable[..., Any], manager: Any, tensor: torch.Tensor) -> Any:
        """Watches the hooks of every engine, since one engine's output may be another's input."""
        hook, engine = original(manager, tensor), engine_of(manager)
        if engine is None or engine.gradient_accumulation_steps() == 1:
            return hook
        self._may_fire, mark = True, self._mark(tensor)
        watcher = weakref.ref(self)  # a pipeline keeps its last outputs, and so this hook, after the check has ended

        def watched(gradient: torch.Tensor | None) -> Any:
            result = hook(gradient)
            if result is not None and result is not gradient and (divisions := watcher()):
                divisions._divided(mark, 1 / engine.gradient_accumulation_steps())
            return result

        return watched

    def _mark(self, tensor: torch.Tensor, factor: float = 1.0) -> _Mark:
        mark = _Mark(tensor.output_nr, factor)
        node: Any = tensor.grad_fn  # torch declares `metadata` as a method, which it is not
        if node is not None:
            node.metadata.setdefault(self._key, []).append(mark)
        return mark

    def mark_constant(self, tensor: torch.Tensor, factor: float) -> None:
        """`tensor` is the script's loss times `factor`."""
        self._has_constants = True
        self._mark(tensor, factor)

    def _divided(self, mark: _Mark, factor: float) -> None:
        if self._in_pass:
            mark.factor = factor
            self._fired.append(mark)
        elif torch.is_grad_enabled():  # autograd.grad(create_graph=True), whose result is for the next loss
            self._query_error = 1 - factor

    def begin_pass(self, roots: Sequence[torch.Tensor]) -> None:
        self._in_pass = True
        if self._may_fire:
            self._watch_loss_arithmetic(roots)

    def end_pass(self) -> None:
        for mark in self._fired:
            mark.factor = 1.0
        self._in_pass = False
        self._fired.clear()
        self._flows.clear()
        self._hooks.remove()

    def _watch_loss_arithmetic(self, roots: Sequence[torch.Tensor]) -> None:
        """Scripts add terms with a weight of zero, to keep parameters in use. No hook can weigh those wrongly."""
        nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
        for node in nodes:
            if node.name().startswith("MulBackward"):
                self._hooks.after_node(node, functools.partial(self._note_flow, node))
            if len(nodes) < _LOSS_NODES:
                nodes += [child for child, _ in node.next_functions if child is not None and child not in nodes]

    def _note_flow(self, node: Node, gradients: Sequence[torch.Tensor | None], _: Any) -> None:
        self._flows[node] = [each.any() for each in gradients if each is not None and not each.is_sparse]

    def on_edge(self, node: Node, output: int) -> float:
        return math.prod(mark.factor for mark in node.metadata.get(self._key, ()) if mark.output == output)

    def factors(self, roots: Sequence[torch.Tensor], right: float | None) -> Factors:
        """After a pass. Of several paths to a parameter, the one with the factor nearest to `right` is the rule."""
        query_error, self._query_error = self._query_error, 0.0
        if not (self._fired or self._has_constants or query_error):
            return Factors(1.0)
        by_parameter, elsewhere = self._walk(roots, dead=())
        if any(len(found) > 1 for found in by_parameter.values()):
            by_parameter, elsewhere = self._walk(roots, self._dead_nodes())
        votes = collections.Counter(factor for found in by_parameter.values() for factor in found)
        common = votes.most_common(1)[0][0] if votes else min(elsewhere, default=1.0)
        if len(votes) <= 1 and not query_error:
            return Factors(common)
        count = len(self._ledger.samples.parameters)
        factors, errors = [1.0] * count, [query_error] * count
        for index, found in by_parameter.items():
            rule = min(found, key=lambda factor: abs(math.log(factor / (right or common))))
            factors[index] = rule / common
            errors[index] = max(errors[index], *(abs(factor / rule - 1) for factor in found))
        return Factors(common, Shares(factors, errors))

    def weights_of(self, terms: Terms, loss: Loss, wanted: float) -> PassWeights:
        """After a pass: the weights within the loss, as if the framework gave the loss itself the `wanted` one."""
        is_scaled = terms.nodes and (self._fired or self._has_constants)
        factors = dict(self._paths(loss.roots, dead=())) if is_scaled else {}
        received = loss.factor()
        assert received is not None
        return terms.weights(lambda node: wanted / factors.get(node, 1.0) / received)

    def _dead_nodes(self) -> Collection[Node]:
        """The loss's terms with a weight of zero. Waits for the device, so ask only if the pass looks wrong."""
        return {node for node, flows in self._flows.items() if flows and not any(flows)}

    def _walk(self, roots: Sequence[torch.Tensor], dead: Collection[Node]) -> tuple[dict[int, set[float]], set[float]]:
        """The factors of the paths to each parameter that got a gradient, and of those to other leaves."""
        index_of, met = self._ledger.samples.index_of, set()
        found: dict[int, set[float]] = {}
        checkpoints: set[float] = set()
        elsewhere: set[float] = set()
        for node, factor in self._paths(roots, dead):
            met.update(node.metadata.get(self._key, ()))
            if hasattr(node, "variable"):
                index = index_of.get(id(node.variable))
                (elsewhere if index is None else found.setdefault(index, set())).add(factor)
            elif isinstance(node, torch.autograd.function.BackwardCFunction) and "heckpoint" in type(node).__name__:
                checkpoints.add(factor)
        if not dead and not met.issuperset(self._fired):
            self._ledger.doubts.add("DeepSpeed divided a gradient in a part of the graph that the check cannot read")
        # A reentrant checkpoint builds its part of the graph only during the pass.
        hidden = checkpoints or set().union(*found.values()) or elsewhere or {1.0}
        return {index: found.get(index, hidden) for index in self._ledger.produced.pending}, elsewhere

    def _paths(self, roots: Sequence[torch.Tensor], dead: Collection[Node]) -> Iterator[tuple[Node, float]]:
        """Each node, once for each factor that the paths to it have."""
        edges, seen = [(root.grad_fn, root.output_nr, 1.0) for root in roots], set()
        while edges:
            node, output, factor = edges.pop()
            if node is not None and node not in dead:
                state = node, float(f"{factor * self.on_edge(node, output):.12g}")  # rounded, so order cannot matter
                if state not in seen:
                    seen.add(state)
                    yield state
                    edges += [(child, number, state[1]) for child, number in node.next_functions]
