"""Measure the flux into and out of a part of the graph: a custom Function, compiled code, or a hook."""

from __future__ import annotations

import functools
from typing import Any, Callable, Hashable, Iterable, Sequence

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import unserializable_hook

from . import torch_internals
from .books import Call, Role, Side
from .fused_sums import FusedSum, is_a_dummy, may_be_fused
from .tangents import Reading, as_reals
from .torch_internals import Node, base_of, number_of
from .trace import Trace

Gradients = Sequence["torch.Tensor | None"]
_Tangent = Callable[[torch.Tensor], "torch.Tensor | None"]  # for a gradient: the tangent of the tensor that gets it


def _fixed(reading: Reading) -> _Tangent:
    return lambda gradient: reading.values()


def _edge_of(tensor: torch.Tensor) -> Hashable:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class _Meter:
    """A hook that books the flux of some of a node's gradients. It must not hold the node."""

    def __init__(self, trace: Trace, call: Call, side: Side, tangents: list[tuple[int, _Tangent]]) -> None:
        self._trace, self._call, self._side, self._tangents = trace, call, side, tangents
        trace.held.add(self)

    def release(self) -> None:
        self._tangents = []

    def __call__(self, gradients: Gradients, *_: Any) -> None:
        if not self._tangents:
            return
        books = self._trace.books
        with self._trace.aside:
            for position, tangent_for in self._tangents if books.is_open else ():
                if (gradient := gradients[position]) is None:
                    continue
                if (tangent := tangent_for(gradient)) is not None:
                    books.enter(self._call, self._side, books.measure(gradient, tangent))
            if not torch_internals.keeps_graph():  # the script may hold the graph far into the next forward pass
                self.release()


class _FusedMeter:
    """In the place of a `_Meter`, for one weight."""

    def __init__(self, trace: Trace, call: Call, position: int, weight: torch.Tensor) -> None:
        self._trace, self._call, self._position, self._sum = trace, call, position, FusedSum(weight)

    def begin(self, _: Gradients) -> None:
        if self._trace.books.is_open and not self._trace.failure:
            with self._trace.aside:
                self._sum.begin()

    def end(self, gradients: Gradients, _: Gradients) -> None:
        trace, weight = self._trace, self._sum.weight
        if trace.books.is_open and not trace.failure:
            with trace.aside:
                if (added := self._sum.added()) is not None:
                    trace.books.enter(self._call, Side.PASSED, trace.leaves.book_past_autograd(weight, added))
                if (gradient := gradients[self._position]) is not None and not is_a_dummy(weight):
                    tangent = _of_leaf(trace.leaves.draw_for(weight), gradient)
                    trace.books.enter(self._call, Side.PASSED, trace.books.measure(gradient, tangent))


def after_other_hooks(node: Node, hook: Callable[[Gradients, Gradients], None]) -> None:
    """A module's backward hooks are put on its node later, and may replace the gradients."""
    waiting = [hook]

    def register(_: Gradients) -> None:
        if waiting:
            torch_internals.current_node().register_hook(waiting.pop())

    node.register_prehook(register)


class FluxCrossing:
    """Made with a call's real-valued inputs: just before it, or with the number of its `first_node`."""

    def __init__(self, trace: Trace, inputs: Sequence[torch.Tensor], first_node: int | None = None) -> None:
        self._trace = trace
        self._tangents: dict[Hashable, _Tangent] = {}
        # An operation in place on a view hands its gradient to the base.
        for tensor in (each for given in inputs for each in (base_of(given), given) if each.requires_grad):
            self._note(tensor)
        # Only now, since asking a view for its node may have made one.
        self._first_node = torch_internals.next_node_number() if first_node is None else first_node

    def _note(self, tensor: torch.Tensor) -> None:
        if (tangent := self._trace.table.find(tensor)) is not None:
            self._tangents[_edge_of(tensor)] = _fixed(tangent.hold(tensor))

    def is_new(self, tensor: torch.Tensor) -> bool:
        return tensor.grad_fn is not None and number_of(tensor.grad_fn) >= self._first_node

    def watch(self, call: Call, results: Iterable[torch.Tensor]) -> bool:
        """Once the results have their tangents. False if the call has read more of the graph than it was given."""
        ends = {id(end): end for end in map(self._end_of, results) if self.is_new(end)}.values()
        received: dict[Node, list[tuple[int, _Tangent]]] = {}
        for end in ends:
            self._note(end)
            received.setdefault(end.grad_fn, []).append((end.output_nr, self._tangents[_edge_of(end)]))
        passed = self._ways_out(call, list(received))
        if passed is None:
            return False
        for node, tangents in received.items():
            node.register_prehook(_Meter(self._trace, call, Side.RECEIVED, tangents))
        for node, tangents in passed.items():
            after_other_hooks(node, _Meter(self._trace, call, Side.PASSED, tangents))
        return True

    def _end_of(self, result: torch.Tensor) -> torch.Tensor:
        """A view's own node drops out of the graph if the view is written later."""
        base = base_of(result)
        return base if self.is_new(base) and not isinstance(result.grad_fn, BackwardCFunction) else result

    def _ways_out(self, call: Call, nodes: list[Node]) -> dict[Node, list[tuple[int, _Tangent]]] | None:
        """Also the edges by which one result feeds another, since the first one's meter counts those too."""
        ways: dict[Node, list[tuple[int, _Tangent]]] = {}
        seen = set(nodes)
        for node in nodes:
            for position, (child, output) in enumerate(node.next_functions):
                leaf: Any = getattr(child, "variable", None)
                edge = (child, output) if leaf is None else id(leaf)
                if leaf is not None:
                    call.parameters.add(id(leaf))
                if leaf is not None and edge not in self._tangents:
                    self._tangents[edge] = functools.partial(_of_leaf, self._trace.leaves.draw_for(leaf))
                if may_be_fused(leaf):
                    meter = _FusedMeter(self._trace, call, position, leaf)
                    node.register_prehook(meter.begin)
                    node.register_hook(meter.end)
                elif edge in self._tangents:
                    ways.setdefault(node, []).append((position, self._tangents[edge]))
                elif child is not None and child not in seen:
                    if number_of(child) < self._first_node:
                        return None
                    seen.add(child)
                    nodes.append(child)
        return ways


def _of_leaf(draw: Callable[[Any], torch.Tensor], gradient: torch.Tensor) -> torch.Tensor:
    """By the gradient's shape, since under ZeRO-3 the leaf itself may be empty by now."""
    return draw(as_reals(gradient).shape)


def measured_hook(trace: Trace, hook: Callable[[Any], Any], tensor: torch.Tensor, line: str) -> Callable[[Any], Any]:
    """Whatever a hook does to a gradient is meant. `line` is where the model registers it, or empty."""
    tangent = trace.table.find(tensor)
    if tangent is None or (reading := tangent.hold(tensor)).is_zero:
        return hook
    call = Call(f"the hook at {line}", Role.CHOSEN if line else Role.TRUSTED)
    return _between_meters(trace, call, hook, reading, reading)


def _between_meters(
    trace: Trace, call: Call, hook: Callable[[Any], Any], received: Reading, passed: Reading
) -> Callable[[Any], Any]:
    before = _Meter(trace, call, Side.RECEIVED, [(0, _fixed(received))])
    after = _Meter(trace, call, Side.PASSED, [(0, _fixed(passed))])

    @unserializable_hook
    def measured(gradient: torch.Tensor | None) -> Any:
        before([gradient])
        changed = hook(gradient)
        after([gradient if changed is None else changed])
        return changed

    return measured


def watch_hidden_write(trace: Trace, call: Call, tensor: torch.Tensor, before: Reading, after: Reading) -> None:
    """Autograd knows nothing of the write, and passes the same gradient on."""
    tensor.register_hook(_between_meters(trace, call, lambda gradient: None, after, before))


def book_roots(trace: Trace, roots: Sequence[Any], gradients: Sequence[torch.Tensor | None]) -> None:
    books = trace.books
    for root, gradient in zip(roots, gradients):
        if not isinstance(root, torch.Tensor):
            raise TypeError(f"a backward pass starts from a {type(root).__name__}")
        reading, origins = trace.table.of_root(root)
        books.origins |= origins
        if gradient is not None and (values := reading.values()) is not None:
            is_a_loss = gradient.numel() == 1 and len(books.passes) == 1
            call = Call("a root", Role.LOSS if is_a_loss else Role.TRUSTED)
            books.enter(call, Side.PASSED, books.measure(gradient, values))
