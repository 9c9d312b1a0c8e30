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
from .crossings import Crossing, measured_hook
from .derivatives import HALVES, Randomness, Tangents, widened
from .rules import RULES, NoSlope
from .table import HIDDEN, UNWRITTEN, Inside, collective_behind, origins_of
from .tangents import Tangent, is_dense, is_real_valued
from .torch_internals import base_of
from .trace import Trace


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INERT = _names(
    "size dim numel stride element_size is_floating_point is_complex is_contiguous data_ptr storage_offset __len__ "
    "__hash__ __repr__ __format__ __deepcopy__ __reduce_ex__ backward grad retain_grad requires_grad_ share_memory_ "
    "squeeze_ unsqueeze_ t_ transpose_ record_stream register_post_accumulate_grad_hook _set_grad_enabled"
)
_VIEWING_ATTRIBUTES = _names("data T mT H mH real imag")
_DETACHING = _names("data detach")
_IN_PLACE = _names("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__")
_OVERWRITING = _names("__setitem__ copy_ zero_ fill_")
_UNWRITING = _names("empty empty_like empty_strided new_empty new_empty_strided")
_SHAPED_LIKE = _UNWRITING | _names("zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full")
_ESCAPING = _names("item tolist numpy __array__ __float__ __dlpack__")
_ROUNDING = _names("round floor ceil trunc sign sgn floor_divide __floordiv__ heaviside bernoulli bucketize argmax")
_TO_INTEGERS = _names("to type int long short char byte")
_SELECTING = _names("clamp clip clamp_min clamp_max hardtanh relu minimum maximum")
_ATTENDING = _names("scaled_dot_product_attention multi_head_attention_forward")
_PLAIN = (torch.Tensor, nn.Parameter)


def follow(trace: Trace, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the operation, and returns its result."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        name = attribute if name == "__get__" and attribute in _VIEWING_ATTRIBUTES else f"{name}{attribute}"
    if name == "__set__data":
        with trace.aside:
            trace.table.set_aside(args[0])
        function(*args)
        with trace.aside:
            trace.table.take_back(args[0])
        return None
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    if name in _INERT or name.startswith(("__get__", "__set__")) or is_collective or torch.is_inference_mode_enabled():
        return function(*args, **kwargs)
    if trace.table.inside is None:
        if name == "register_hook":
            return _register_hook(trace, function, *args, **kwargs)
        if name in _DETACHING or name == "detach_" or not torch.is_grad_enabled():
            _note_stop(trace, name, (args, kwargs))
            return function(*args, **kwargs)
    operation = None
    with trace.aside:
        operation = _Operation(trace, function, name, args, kwargs)
    if operation is None or not operation.is_of_interest:
        return function(*args, **kwargs)
    try:
        result = trace.unfollowed(function, *args, **kwargs)
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        trace.fail(memory.TOO_LITTLE)
    else:
        with trace.aside:
            operation.finish(result)
        return result
    operation.randomness.rewind()
    del operation
    return function(*args, **kwargs)


def _register_hook(trace: Trace, register: Callable[..., Any], tensor: torch.Tensor, hook: Any) -> Any:
    if tensor.grad_fn is not None and not only_observes(
        hook
    ):  # those on leaves outlive the step, so they are not replaced
        with trace.aside:
            line = models_line()
            trace.stops += bool(line)
            hook = measured_hook(trace, hook, tensor, line)
    return register(tensor, hook)


def _note_stop(trace: Trace, name: str, arguments: Any) -> None:
    """A recomputation shows the stops that its first run, under `no_grad`, could not."""
    if name == "detach_" or trace.books.passes:
        with trace.aside:
            for tensor in (each for each in reals_in(arguments) if each.requires_grad):
                found = None if tensor.is_leaf else trace.table.find(tensor)
                is_the_models = isinstance(tensor, nn.Parameter) or (found and found.round == trace.table.round)
                trace.stops += bool(is_the_models and models_line())
                if name == "detach_":
                    trace.table.forget(tensor)


class _Operation:
    """Made just before the real one."""

    def __init__(self, trace: Trace, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._trace, self._function, self._args = trace, function, args
        self._inside, self._kwargs = trace.table.inside, {key: each for key, each in kwargs.items() if key != "out"}
        self._tensors = distinct_tensors_in((args, self._kwargs))
        reals = [] if name in _SHAPED_LIKE else filter(is_real_valued, self._tensors)
        self._found = {id(each): found for each in reals if (found := trace.table.find(each)) is not None}
        self.is_of_interest = bool(self._found) or self._inside is not None
        if not self.is_of_interest:
            return
        namespace, module = torch_internals.namespace_of(function), getattr(function, "__module__", None) or "torch"
        self._name = name.partition(".")[0]
        self._is_custom = namespace not in ("", "aten") or not module.startswith("torch")
        self._is_plain = all(type(each) in _PLAIN for each in self._tensors) and not namespace.startswith(
            ("_c10d", "c10d")
        )
        is_in_place = self._name in _IN_PLACE or kwargs.get("inplace") or (self._name[-1:] == "_" != self._name[-2:-1])
        self._written = reals_in(next(iter((*args, *kwargs.values())))) if is_in_place else []
        self._out = reals_in(kwargs.get("out"))
        self._found_in_out = list(map(trace.table.find, self._out))
        self.randomness = Randomness(self._tensors, [each for each in kwargs.values() if type(each) is torch.Generator])
        self._first_node = torch_internals.next_node_number()
        self._box: Box | None = None
        if self._inside is None and (self._is_custom or not self._is_plain):
            self._box = Box(trace, f"{namespace}::{self._name}".lstrip(":"), (args, kwargs), self._is_plain)
        self._collective = collective_behind(
            origins_of(self._found.get(id(each)) for each in self._tensors if not each.requires_grad)
        )
        self._crossing = Crossing(trace, reals_in(self._tensors)) if self._collective and not self._inside else None
        if self._written or self._out:
            self._check_seals()
        written = {id(base_of(each)) for each in (*self._written, *self._out) if self._has_slope()}
        self._before = [each.clone() if id(base_of(each)) in written else each for each in self._tensors]

    def _has_slope(self) -> bool:
        return any(each.image is not None or each.draw is not None for each in self._found.values())

    def _check_seals(self) -> None:
        for tensor in self._tensors if self._inside is not None else ():
            if id(tensor) in self._found:
                self._trace.table.check_seal(tensor, self._found[id(tensor)])

    def _tangent_of(self, value: Any) -> torch.Tensor | None:
        found = self._found.get(id(value))
        return None if found is None else found.read(value).values()

    def finish(self, result: Any) -> None:
        trace = self._trace
        if self._inside is not None:
            self._note_habits(self._inside, result)
        every = [each for each in self._written or reals_in(result) if is_dense(each)]
        fresh = every if self._written or self._out else [each for each in every if not self._is_a_view(each)]
        if not fresh:
            return
        trace.headroom.ask_for(sum(each.numel() for each in (*self._tensors, *fresh) if is_dense(each)))
        if self._box is not None:
            self._finish_box(self._box, every, result)
            return
        if not (self._written or self._out):
            self._check_seals()
        tangents = self._derive(every) if self._has_slope() else [None] * len(every)
        if tangents is None and self._inside is None:
            self._cut_out(every)
            return
        origins = self._origins() | ({HIDDEN} if tangents is None else set())
        trace.books.operations += self._inside is None
        for tensor, tangent in zip(every, tangents or [None] * len(every)):
            is_constant = self._inside is None and tangent is None and not (tensor.requires_grad or self._written)
            if any(tensor is each for each in fresh) and not is_constant:
                trace.table.put(tensor, tangent, origins)
                trace.books.dtypes.update([tensor.dtype] * (tangent is not None))
        if self._crossing is not None:  # the flux towards an input without a graph ends here
            self._crossing.watch(Call(self._collective, Role.JOINT), fresh)

    def _origins(self) -> frozenset[Any]:
        if self._name in _UNWRITING:
            return frozenset([UNWRITTEN])
        overwritten = set(map(id, self._written)) if self._name in _OVERWRITING else ()
        kept = origins_of([*self._found_in_out, *map(self._found.get, overwritten)]) - {UNWRITTEN}
        others = (found for key, found in self._found.items() if key not in overwritten)
        return origins_of(others) | kept | ({HIDDEN} if self._is_custom or not self._is_plain else set())

    def _is_a_view(self, result: torch.Tensor) -> bool:
        table = self._trace.table
        for tensor in self._tensors:
            if base_of(tensor) is base_of(result):
                if tensor is not base_of(tensor) and tensor.requires_grad and table.is_severed(tensor):
                    table.sever(result)
                return True
        if self._name in _DETACHING:
            table.share(result, next(iter(self._found.values()), Tangent(result)))
        return self._name in _DETACHING

    def _note_habits(self, inside: Inside, result: Any) -> None:
        known = (inside.tangents.get(base_of(each)) for each in (*self._written, *self._out))
        inside.has_effects |= None in known or "generator" in self._kwargs
        if self._has_slope():
            discrete = [each for each in distinct_tensors_in(result) if not is_real_valued(each)]
            name = self._name.rstrip("_") if self._written else self._name
            inside.is_opaque |= name in _ESCAPING
            inside.rounds |= name in _ROUNDING or (name in _TO_INTEGERS and bool(discrete))
            inside.selects |= name in _SELECTING or bool(discrete)

    def _derive(self, results: Sequence[torch.Tensor]) -> Tangents | None:
        if self._is_custom or not self._is_plain:
            return None
        rule = RULES.get(self._function) if not self._written else None
        try:
            tangent = rule(self._args, self._kwargs, results[0], self._tangent_of) if rule else None
        except NoSlope:
            return None
        if tangent is not None:
            return [tangent.nan_to_num_(0.0, 0.0, 0.0)]
        given = [self._tangent_of(each) for each in self._tensors]
        found = derivatives.by_forward_mode(self._repeat, self._before, given, results, self.randomness)
        # Where a tangent is not finite, as behind a mask of -inf, the gradient is zero or the step is not judged.
        return found and [None if each is None else each.nan_to_num(0.0, 0.0, 0.0) for each in found]

    def _repeat(self, tensors: Sequence[torch.Tensor], is_wide: bool) -> list[torch.Tensor]:
        args, kwargs = with_tensors((self._args, self._kwargs), self._tensors, tensors)
        if is_wide and any(each is half for each in (*args, *kwargs.values()) for half in HALVES):
            args, kwargs = replaced((args, kwargs), torch.dtype, widened)
        with _plain_attention() if self._name in _ATTENDING else contextlib.nullcontext():
            result = self._trace.unfollowed(self._function, *args, **kwargs)
        return with_tensors(self._written, self._tensors, tensors) or [
            each for each in reals_in(result) if is_dense(each)
        ]

    def _cut_out(self, results: Sequence[torch.Tensor]) -> None:
        """Torch's own backward is the reference, so nothing is lost where it has no forward mode."""
        if self._written:
            raise NotImplementedError(f"{self._name} has no forward mode")
        box = Box(self._trace, self._name, (self._args, self._kwargs), may_repeat=False, first_node=self._first_node)
        box.cut(results, Role.TRUSTED)

    def _finish_box(self, box: Box, results: Sequence[torch.Tensor], result: Any) -> None:
        if not self._is_plain or box.has_communicated:
            box.cut(results, Role.UNJUDGED, "it communicates, or works on a subclass of Tensor")
            return
        results = [each for each in results if each.requires_grad] or results
        estimate = box.estimate(lambda others: self._function(*others[0], **others[1]), results, result)
        if estimate is None:
            box.cut(results, Role.UNJUDGED, "it fails on other values")
        elif any(each.requires_grad for each in results) or not any(each.requires_grad for each in box.inputs):
            box.pass_on(results, estimate.tangents, Role.JUDGED, estimate.uncertainty)


def _plain_attention() -> Any:
    """The fused kernels have no forward mode."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.MATH)
