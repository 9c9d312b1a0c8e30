"""Give the results of each of torch's operations their tangents."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch
from torch import nn

from ...containers import replaced
from ..hooks import only_observes
from . import derivatives, memory, torch_internals
from .books import Call, Role
from .boxes import Box, distinct_tensors_in, reals_in, with_tensors
from .callers import models_line
from .crossings import FluxCrossing, measured_hook
from .derivatives import HALVES, Randomness, Tangents, widened
from .kinds import SET_DATA, OperationKind, kind_of
from .rules import RULES, NoSlope
from .table import HIDDEN, ROUNDED, UNWRITTEN, Inside, collective_behind, origins_of
from .tangents import Origins, Tangent, is_dense, is_real_valued
from .torch_internals import base_of
from .trace import Trace


def follow(
    trace: Trace, function: Callable[..., Any], kind: OperationKind, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Runs the operation, and returns its result."""
    if torch.is_inference_mode_enabled():
        return function(*args, **kwargs)
    if kind.name == "grad_fn":
        trace.books.may_have_node_hooks = trace.books.may_have_node_hooks or bool(models_line())
        return function(*args, **kwargs)
    if kind.name == SET_DATA:
        return _set_data(trace, function, *args)
    if trace.table.inside is None and kind.name == "register_hook":
        return _register_hook(trace, function, *args, **kwargs)
    if trace.table.inside is None and (kind.detaches or not torch.is_grad_enabled()):
        _note_stop(trace, kind, (args, kwargs))
        return function(*args, **kwargs)
    operation = None
    with trace.aside:
        operation = _Operation.of(trace, function, kind, args, kwargs)
    if operation is None:
        return function(*args, **kwargs)
    try:
        result = trace.unfollowed(function, *args, **kwargs)
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
    else:
        with trace.aside:
            operation.finish(result)
        return result
    # The tangents may have taken the memory that the job needs, so it tries again without them.
    trace.fail(memory.TOO_LITTLE)
    operation.randomness.rewind()
    del operation
    return function(*args, **kwargs)


def _set_data(trace: Trace, assign: Callable[..., Any], tensor: torch.Tensor, data: torch.Tensor) -> None:
    with trace.aside:
        trace.table.set_aside(tensor)
    assign(tensor, data)
    with trace.aside:
        trace.table.take_back(tensor)


def _register_hook(trace: Trace, register: Callable[..., Any], tensor: torch.Tensor, hook: Any) -> Any:
    """A leaf's hook outlives the step, so it is measured from outside and not replaced."""
    if tensor.grad_fn is not None and not only_observes(hook):
        with trace.aside:
            line = models_line()
            trace.stops += bool(line)
            hook = measured_hook(trace, hook, tensor, line)
    return register(tensor, hook)


def _note_stop(trace: Trace, kind: OperationKind, arguments: Any) -> None:
    """A recomputation shows the stops that its first run, under `no_grad`, could not."""
    loses_graph = kind.detaches and kind.is_in_place
    if loses_graph or trace.books.passes:
        with trace.aside:
            for tensor in (each for each in reals_in(arguments) if each.requires_grad):
                found = None if tensor.is_leaf else trace.table.find(tensor)
                is_the_models = isinstance(tensor, nn.Parameter) or (found and found.round == trace.table.round)
                trace.stops += bool(is_the_models and models_line())
                if loses_graph:
                    trace.table.forget(tensor)


class _Operation:
    """Made just before the real one."""

    @classmethod
    def of(
        cls, trace: Trace, function: Any, kind: OperationKind, args: Any, kwargs: dict[str, Any]
    ) -> _Operation | None:
        """None for one on constants."""
        tensors = distinct_tensors_in((args, [each for key, each in kwargs.items() if key != "out"]))
        reals = filter(is_real_valued, tensors) if kind.reads_values else ()
        found = {id(each): tangent for each in reals if (tangent := trace.table.find(each)) is not None}
        return cls(trace, function, (args, kwargs), tensors, found) if found or trace.table.inside else None

    def __init__(
        self, trace: Trace, function: Any, arguments: Any, tensors: list[torch.Tensor], found: dict[int, Tangent]
    ) -> None:
        self._trace, self._inside, self._function = trace, trace.table.inside, function
        self._kind, self._tensors, self._found = kind_of(function), tensors, found
        self._args, kwargs = arguments
        self._kwargs = {key: each for key, each in kwargs.items() if key != "out"}
        self._has_slope = any(each.has_slope for each in found.values())
        self._is_rounded = False
        self._is_plain = not self._kind.is_collective and all(type(x) in (torch.Tensor, nn.Parameter) for x in tensors)
        self._is_torchs = self._is_plain and not self._kind.is_custom
        is_in_place = self._kind.is_in_place or kwargs.get("inplace")
        self._in_place = reals_in(next(iter((*self._args, *kwargs.values())))) if is_in_place else []
        self._written = self._in_place + reals_in(kwargs.get("out"))
        self._old = [trace.table.find(each) for each in self._written if self._kind.overwrites or not is_in_place]
        self.randomness = Randomness(tensors, [each for each in kwargs.values() if type(each) is torch.Generator])
        self._first_node = torch_internals.next_node_number()
        needs_box = self._inside is None and not self._is_torchs
        self._box = Box(trace, self._kind.name, arguments, may_repeat=self._is_plain) if needs_box else None
        self._collective = collective_behind(origins_of(found.get(id(x)) for x in tensors if not x.requires_grad))
        self._crossing = FluxCrossing(trace, reals_in(tensors)) if self._collective and not self._inside else None
        if self._written:
            self._check_seals()
        spoilt = {id(base_of(each)) for each in self._written if self._has_slope}
        self._before = [each.clone() if id(base_of(each)) in spoilt else each for each in tensors]

    def _check_seals(self) -> None:
        for tensor in self._tensors if self._inside is not None else ():
            if id(tensor) in self._found:
                self._trace.table.check_seal(tensor, self._found[id(tensor)])

    def _tangent_of(self, value: Any) -> torch.Tensor | None:
        found = self._found.get(id(value))
        return None if found is None else found.read(value).values()

    def finish(self, result: Any) -> None:
        if self._inside is not None:
            self._note_habits(self._inside, result)
        results = self._in_place or _dense_reals_in(result)
        fresh = {id(each) for each in results if self._written or not self._is_a_view(each)}
        if not fresh:
            return
        self._trace.headroom.ask_for(sum(each.numel() for each in (*self._tensors, *results) if is_dense(each)))
        if self._box is not None:
            self._finish_box(self._box, results, result)
            return
        if not self._written:
            self._check_seals()
        tangents = self._derive(results) if self._has_slope else [None] * len(results)
        if tangents is None and self._inside is None:
            self._cut_out(results)
            return
        origins = self._origins() | ({HIDDEN} if tangents is None or not self._is_torchs else set())
        pairs = zip(results, tangents or [None] * len(results))
        self._put([(tensor, tangent) for tensor, tangent in pairs if id(tensor) in fresh], origins)

    def _put(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor | None]], origins: Origins) -> None:
        books = self._trace.books
        books.operations += self._inside is None
        for tensor, tangent in pairs:
            if tangent is not None:
                books.dtypes.add(tensor.dtype)
            if tangent is not None or tensor.requires_grad or self._written or self._inside is not None:
                self._trace.table.put(tensor, tangent, origins)
        if self._crossing is not None:  # the flux towards an input without a graph ends here
            self._crossing.watch(Call(self._collective, Role.JOINT), [tensor for tensor, _ in pairs])

    def _origins(self) -> Origins:
        if self._kind.allocates:
            return frozenset([UNWRITTEN])
        read = (each for each in self._found.values() if not (self._kind.overwrites and each in self._old))
        return origins_of(read) | (origins_of(self._old) - {UNWRITTEN}) | ({ROUNDED} if self._is_rounded else set())

    def _is_a_view(self, result: torch.Tensor) -> bool:
        table = self._trace.table
        for tensor in self._tensors:
            if base_of(tensor) is base_of(result):
                if tensor is not base_of(tensor) and tensor.requires_grad and table.is_severed(tensor):
                    table.sever(result)
                return True
        if self._kind.detaches:
            table.share(result, next(iter(self._found.values()), Tangent(result)))
        return self._kind.detaches

    def _note_habits(self, inside: Inside, result: Any) -> None:
        kind, writes_others = self._kind, any(base_of(each) not in inside.tangents for each in self._written)
        inside.has_effects |= writes_others or "generator" in self._kwargs
        discrete = [each for each in distinct_tensors_in(result) if not is_real_valued(each)]
        if self._has_slope:
            inside.is_opaque |= kind.lets_values_escape
            inside.selects |= kind.selects or bool(discrete)
            self._is_rounded = kind.rounds or (kind.may_cast and bool(discrete))
        self._is_rounded |= any(base_of(each) in inside.rounded for each in self._tensors)
        inside.rounded.update({base_of(each): True for each in discrete if self._is_rounded})

    def _derive(self, results: Sequence[torch.Tensor]) -> Tangents | None:
        """Where a tangent is not finite, as behind a mask of -inf, the gradient is zero or the step is not judged."""
        if not self._is_torchs:
            return None
        rule = None if self._written and not self._in_place else RULES.get(self._function)
        try:
            tangent = rule(self._args, self._kwargs, results[0], self._tangent_of) if rule else None
        except NoSlope:
            return None
        if tangent is not None:
            return [tangent.nan_to_num_(0.0, 0.0, 0.0)]
        given = [self._tangent_of(each) for each in self._tensors]
        found = derivatives.by_forward_mode(self._repeat, self._before, given, results, self.randomness)
        return found and [None if each is None else each.nan_to_num(0.0, 0.0, 0.0) for each in found]

    def _repeat(self, tensors: Sequence[torch.Tensor], is_wide: bool) -> list[torch.Tensor]:
        args, kwargs = with_tensors((self._args, self._kwargs), self._tensors, tensors)
        if is_wide and any(each is half for each in (*args, *kwargs.values()) for half in HALVES):
            args, kwargs = replaced((args, kwargs), torch.dtype, widened)
        with _plain_attention() if self._kind.attends else contextlib.nullcontext():
            result = self._trace.unfollowed(self._function, *args, **kwargs)
        return with_tensors(self._in_place, self._tensors, tensors) or _dense_reals_in(result)

    def _cut_out(self, results: Sequence[torch.Tensor]) -> None:
        """Torch's own backward is the reference, so nothing is lost where it has no forward mode."""
        if self._written:
            raise NotImplementedError(f"{self._kind.name} has no forward mode")
        box = Box(self._trace, self._kind.name, self._tensors, may_repeat=False, first_node=self._first_node)
        box.cut(results, Role.TRUSTED)

    def _finish_box(self, box: Box, results: Sequence[torch.Tensor], result: Any) -> None:
        if not self._is_plain or box.has_communicated:
            box.cut(results, Role.UNJUDGED, "it communicates, or works on a subclass of Tensor")
            return
        graded = [each for each in results if each.requires_grad]
        if not graded and any(each.requires_grad for each in box.inputs):  # it has no backward, and so detaches
            return
        estimate = box.estimate(lambda others: self._function(*others[0], **others[1]), graded or results, result)
        if estimate is None:
            box.cut(results, Role.UNJUDGED, "it fails on other values")
        else:
            box.pass_on(graded or results, estimate.tangents, Role.JUDGED, estimate.uncertainty)


def _dense_reals_in(value: Any) -> list[torch.Tensor]:
    return [each for each in reals_in(value) if is_dense(each)]


def _plain_attention() -> Any:
    """The fused kernels have no forward mode."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.MATH)
