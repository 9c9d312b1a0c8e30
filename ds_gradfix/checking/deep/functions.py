"""Custom autograd Functions. Their forward is followed where torch can see it, and is otherwise run again."""

from __future__ import annotations

import functools
import operator
import threading
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction

from ...containers import found_in
from .books import Role
from .boxes import Box, reals_in
from .callers import is_plumbing
from .crossings import Gradients, after_other_hooks
from .derivatives import Tangents, are_alike, norm_of
from .table import ROUNDED, Inside, are_followed
from .tangents import is_dense
from .torch_internals import base_of
from .trace import Trace

_CHECKPOINTS = ("torch.utils.checkpoint", "megatron.core.tensor_parallel.random")  # DeepSpeed's is among its plumbing
_ZERO3_HOOKS = "deepspeed.runtime.zero.parameter_offload"  # an identity around each module, which counts its calls
_NO_RERUN = "torch cannot look into its forward, which {}"


class Functions:
    """`follow_here` has this thread's operations followed, until the autograd node that calls it returns."""

    def __init__(self, trace: Trace, follow_here: Callable[[], object]) -> None:
        self._trace, self._follow_here = trace, follow_here

    def apply(self, kind: type, apply: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        trace = self._trace
        if not trace.is_following() or (trace.table.inside is None and not torch.is_grad_enabled()):
            return apply(*args, **kwargs)
        if trace.table.inside is not None or kind.__module__ == _ZERO3_HOOKS:
            result = apply(*args, **kwargs)
            with trace.aside:
                self._share_tangents(reals_in(args), reals_in(result))
            return result
        is_trusted = is_plumbing(kind.__module__) or kind.__module__ in _CHECKPOINTS
        box, inside, talks = None, None, trace.models_collectives
        with trace.aside:
            box = Box(trace, kind.__name__, (args, kwargs), may_repeat=not is_trusted)
            if not is_trusted:
                inside = trace.table.enter(box.inputs)
                box.call.leaves = inside.leaves
        if box is None:
            return apply(*args, **kwargs)
        trace.leaves.open_calls.append(box.call)
        try:
            result = apply(*args, **kwargs)
            with trace.aside:
                if not trace.failure:
                    forward = _Forward(trace, box, result, talks != trace.models_collectives)
                    forward.settle(inside, (args, kwargs), lambda others: apply(*others[0], **others[1]))
                    recomputes = any(map(callable, args)) or not box.call.leaves <= set(map(id, args))
                    self._follow_backward(forward, recomputes)
            return result
        finally:
            trace.table.inside = None if inside else trace.table.inside
            trace.leaves.open_calls.remove(box.call)

    def _share_tangents(self, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        """For results that are inputs under another name."""
        table = self._trace.table
        for result in filter(is_dense, results):
            for given in filter(is_dense, inputs):
                if base_of(given) is not base_of(result) and _is_alias(given, result) and (found := table.find(given)):
                    table.share(result, found)

    def _follow_backward(self, forward: _Forward, recomputes: bool) -> None:
        node = next((each.grad_fn for each in forward.results if isinstance(each.grad_fn, BackwardCFunction)), None)
        if node is not None:
            backward = _Backward(self._trace, forward, self._follow_here if recomputes else None)
            node.register_prehook(backward.begin)
            after_other_hooks(node, backward.end)


def _is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.data_ptr(), one.shape, one.stride()) == (other.data_ptr(), other.shape, other.stride())


class _Forward:
    """Decides from a Function's forward what its backward owes."""

    def __init__(self, trace: Trace, box: Box, result: Any, has_talked: bool) -> None:
        self._trace, self._box, self._result, self._has_talked = trace, box, result, has_talked
        self.call, self.results = box.call, [each for each in reals_in(result) if is_dense(each)]
        if any(each.requires_grad for each in self.results):
            self.results = [each for each in self.results if each.requires_grad]
        self.is_identity = self.selects = self._rounds = False
        self.try_backward: Callable[[], None] | None = None

    def settle(self, inside: Inside | None, arguments: Any, run: Callable[[Any], Any]) -> None:
        """Without `inside`, the Function is trusted."""
        box, results = self._box, self.results
        if inside is None:
            box.cut(results, Role.TRUSTED)
            return
        tangents = self._tangents_seen(inside)
        self._trace.table.inside = None
        if not results or not (box.is_live or (tangents and any(each is not None for each in tangents))):
            return
        uncertainty, self.selects = 0.0, inside.selects
        if tangents is None:
            tangents = self._tangents_of_aliases()
        if tangents is None:
            obstacle = self._obstacle_to_a_rerun(inside, arguments)
            if obstacle or (estimate := box.estimate(run, results, self._result)) is None:
                box.cut(results, Role.UNJUDGED, _NO_RERUN.format(obstacle or "fails on other values"))
                return
            (tangents, uncertainty), self.selects = estimate, any(map(box.lets_values_through, results))
        self.is_identity = all(map(self._is_an_input, results, tangents))
        if box.has_slope and not norm_of(tangents) and not self.is_identity:  # flat between its steps
            box.cut(results, Role.CHOSEN)
            return
        is_chosen = not self._has_talked if self.is_identity else self._rounds
        self._trace.stops += is_chosen
        if self.is_identity and self._has_talked:
            self._trace.books.fruitless.add(self.call.name)
        role = Role.CHOSEN if is_chosen else Role.JOINT if self._has_talked else Role.JUDGED
        box.pass_on(results, tangents, role, uncertainty)
        is_a_loss = torch.is_tensor(self._result) and self._result.numel() == 1
        if is_a_loss and (slope := tangents[0]) is not None and not self._obstacle_to_a_rerun(inside, arguments):
            self.try_backward = functools.partial(box.try_backward, run, slope)

    def _tangents_seen(self, inside: Inside) -> Tangents | None:
        table, tangents = self._trace.table, []
        for result in self.results:
            if (found := inside.tangents.get(base_of(result))) is None:
                return None
            table.check_seal(result, found)
            self._rounds |= ROUNDED in found.origins
            if inside.is_opaque or not are_followed(found.origins):
                return None
            if not result.requires_grad:  # a collective has brought it a tangent, and no gradient will go back
                self._box.origins |= found.origins - {ROUNDED}
            tangents.append(found.read(result).values())
        return tangents

    def _tangents_of_aliases(self) -> Tangents | None:
        box = self._box
        aliases = [[each for each in box.inputs_equal_to(result) if _is_alias(each, result)] for result in self.results]
        return [box.tangent_of(each[0]) for each in aliases] if all(aliases) and not self._has_talked else None

    def _obstacle_to_a_rerun(self, inside: Inside, arguments: Any) -> str:
        if self._box.has_communicated or found_in(arguments, dist.ProcessGroup):
            return "communicates"
        if inside.has_effects or found_in(arguments, nn.Module) or not self._box.is_live:
            return "uses more than its arguments"
        return ""

    def _is_an_input(self, result: torch.Tensor, tangent: torch.Tensor | None) -> bool:
        """Equal values are not enough: an adapter that starts at zero gives those too."""
        for given in self._box.inputs_equal_to(result):
            own = self._box.tangent_of(given)
            if own is tangent or (own is not None and tangent is not None and are_alike([tangent], [own.to(tangent)])):
                return True
        return False


class _Backward:
    """Corrects a call's role by what its backward is seen to do. It must not hold the node."""

    def __init__(self, trace: Trace, forward: _Forward, follow_here: Callable[[], object] | None) -> None:
        self._trace, self._call, self._follow_here = trace, forward.call, follow_here
        self._is_identity, self._selects, self._try_backward = (
            forward.is_identity,
            forward.selects,
            forward.try_backward,
        )
        self._counts: tuple[int, ...] | None = None
        trace.held.add(self)

    def release(self) -> None:
        self._try_backward = None

    def _count(self) -> tuple[int, ...]:
        trace = self._trace
        return trace.models_collectives, trace.books.operations, trace.books.nested_passes, trace.stops

    def begin(self, _: Gradients) -> None:
        trace = self._trace
        if trace.books.is_open and not trace.failure:
            self._counts = self._count()
            trace.leaves.open_calls.append(self._call)
            if self._follow_here is not None:
                trace.thread, trace.table.round = threading.get_ident(), trace.table.round + 1
                self._follow_here()

    def end(self, passed: Gradients, received: Gradients) -> None:
        trace, call = self._trace, self._call
        if self._counts is None:
            return
        try_backward, self._try_backward = self._try_backward, None
        has_talked, has_recomputed, has_run_a_pass, has_stops = map(operator.ne, self._counts, self._count())
        self._counts = trace.thread = None
        trace.leaves.open_calls.remove(call)
        with trace.aside:
            if call.role is Role.TRUSTED:
                return
            # Its forward ran without a graph, where nothing tells which stops are meant.
            if (has_recomputed and has_stops) or (has_run_a_pass and (has_talked or call.role is not Role.JUDGED)):
                call.role = Role.TRUSTED
                trace.books.gaps.add(f"what {call.name} does around its recomputation")
            elif has_talked and (call.role is Role.JUDGED or (call.role is Role.CHOSEN and self._is_identity)):
                call.role = Role.JOINT
            elif call.role is Role.JUDGED and self._selects and _goes_straight_through(passed, received):
                call.role = Role.CHOSEN
            elif call.role is Role.JUDGED and try_backward and received[0] is not None and received[0].item() == 1:
                try_backward()  # a gradient of 1 hides a backward that ignores it


def _goes_straight_through(passed: Gradients, received: Gradients) -> bool:
    """A gradient that ignores a mask or a clamp is a straight-through estimator."""
    gradients = [each for each in passed if each is not None]
    return len(gradients) == 1 and any(each is not None and torch.equal(each, gradients[0]) for each in received)
