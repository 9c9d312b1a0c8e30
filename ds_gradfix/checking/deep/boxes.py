"""A call whose backward is not derived from the operations that were followed."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import nn

from ...containers import found_in, replaced
from . import derivatives
from .books import Call, Role, Side
from .crossings import FluxCrossing
from .derivatives import Estimate, Randomness, Tangents
from .table import collective_behind, origins_of
from .tangents import TangentOrigin, is_dense, is_real_valued
from .torch_internals import base_of
from .trace import Trace

_ROUGH = 0.3  # with a larger uncertainty, the function has steps and no slope


def reals_in(value: Any) -> list[torch.Tensor]:
    return [each for each in distinct_tensors_in(value) if is_real_valued(each)]


def distinct_tensors_in(value: Any) -> list[torch.Tensor]:
    return list({id(each): each for each in found_in(value, torch.Tensor)}.values())


def with_tensors(value: Any, originals: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> Any:
    by_id = dict(zip(map(id, originals), others))
    return replaced(value, torch.Tensor, lambda each: by_id[id(each)])


class Box:
    """Made just before the call. Afterwards, one of `pass_on` and `cut` gives the results their tangents."""

    def __init__(
        self, trace: Trace, name: str, arguments: Any, may_repeat: bool, first_node: int | None = None
    ) -> None:
        self._trace, self._arguments = trace, arguments
        self.call = Call(name, Role.JUDGED)
        self._tensors = distinct_tensors_in(arguments)
        self.inputs = [each for each in self._tensors if is_real_valued(each)]
        found = {id(each): trace.table.find(each) for each in self.inputs}
        self._readings = {id(each): t.hold(each) for each in self.inputs if (t := found[id(each)]) is not None}
        self.origins = origins_of(found.values())
        # A tensor has a tangent and no graph only behind a collective, which is to blame for the flux that ends there.
        self._collective = collective_behind(origins_of(found[id(x)] for x in self.inputs if not x.requires_grad))
        self._crossing, self._collectives = FluxCrossing(trace, self.inputs, first_node), trace.collectives
        self._before = self._tensors
        if may_repeat and self.is_live:  # a kernel may overwrite its inputs
            trace.headroom.ask_for(sum(each.numel() for each in self.inputs))
            self._before = [each if isinstance(each, nn.Parameter) else each.clone() for each in self._tensors]
            self._randomness = Randomness(self._tensors, found_in(arguments, torch.Generator))

    @property
    def is_live(self) -> bool:
        return bool(self._readings)

    @property
    def has_slope(self) -> bool:
        return not all(each.is_zero for each in self._readings.values())

    @property
    def has_communicated(self) -> bool:
        return self._collectives != self._trace.collectives

    def tangent_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Of an input, before the call."""
        return self._readings[id(tensor)].values() if id(tensor) in self._readings else None

    def inputs_equal_to(self, result: torch.Tensor) -> list[torch.Tensor]:
        pairs = ((now, old) for now, old in zip(self._tensors, self._before) if id(now) in self._readings)
        alike = ((now, old) for now, old in pairs if is_dense(old) and old.shape == result.shape)
        return [now for now, old in alike if torch.equal(old.to(result), result)]

    def lets_values_through(self, result: torch.Tensor) -> bool:
        alike = (old for old in self._before if old.shape == result.shape and old.dtype == result.dtype)
        return any(((old == result) & (old != 0)).float().mean() > 0.1 for old in alike)

    def estimate(self, run: Callable[[Any], Any], results: Sequence[torch.Tensor], result: Any) -> Estimate | None:
        """`run` makes the call again, on other arguments. `results` are the tensors in `result` that are wanted."""
        places = {id(each): place for place, each in enumerate(found_in(result, torch.Tensor))}

        def repeat(tensors: Sequence[torch.Tensor], is_wide: bool) -> list[torch.Tensor]:
            again = self._trace.unfollowed(run, with_tensors(self._arguments, self._tensors, tensors))
            return [found_in(again, torch.Tensor)[places[id(each)]] for each in results]

        tangents = [self.tangent_of(each) for each in self._tensors]
        return derivatives.by_differences(repeat, self._before, tangents, results, self._randomness)

    def try_backward(self, run: Callable[[Any], Any], tangent: torch.Tensor) -> None:
        """For a Function whose only result is a number with that `tangent`. It gets a gradient that is not 1."""
        books, call = self._trace.books, Call(self.call.name, Role.TRIED, uncertainty=self.call.uncertainty)
        copies = [old.detach().clone().requires_grad_(x.requires_grad) for x, old in zip(self._tensors, self._before)]
        arguments = with_tensors(self._arguments, self._tensors, copies)
        with derivatives.attempt(), derivatives.leaving_no_trace(self._randomness):
            with torch.enable_grad():
                result = self._trace.unfollowed(run, arguments)
            gradient = torch.full_like(result, 0.5)
            passed = self._trace.unfollowed(result.grad_fn.apply, gradient.clone())
            pairs = zip(passed if isinstance(passed, tuple) else [passed], map(self.tangent_of, self._arguments[0]))
            fluxes = [books.measure(g.sum_to_size(t.shape), t) for g, t in pairs if g is not None and t is not None]
            books.enter(call, Side.RECEIVED, books.measure(gradient, tangent))
            for flux in fluxes:
                books.enter(call, Side.PASSED, flux)

    def pass_on(self, results: Sequence[torch.Tensor], tangents: Tangents, role: Role, uncertainty: float = 0) -> None:
        if uncertainty > _ROUGH:
            self.cut(results, Role.CHOSEN)
            return
        self.call.role, self.call.uncertainty = role, uncertainty
        if self._collective:
            self.call.role, self.call.name = Role.JOINT, self._collective
        for result, tangent in zip(results, tangents):
            self._trace.table.put(result, tangent, self.origins)
        self.watch(results)

    def cut(self, results: Sequence[torch.Tensor], role: Role, why_unjudged: str = "") -> None:
        """What lies before the call and what lies after it are then each right or wrong on their own."""
        self.call.role, self.call.why_unjudged = role, why_unjudged
        self._trace.stops += 1
        bases = {id(base_of(each)) for each in self.inputs}
        for result in results:
            is_an_inputs = id(base_of(result)) in bases and not self._crossing.is_new(base_of(result))
            if result.requires_grad and is_dense(result) and not is_an_inputs:
                self._trace.table.put_fresh(result, self.origins)
        if self._collective:
            self._trace.books.gaps.add(f"{self._collective}, whose result goes into {self.call.name}")
        self.watch(results)

    def watch(self, results: Sequence[torch.Tensor]) -> None:
        books = self._trace.books
        books.operations += 1
        books.dtypes.update(each.dtype for each in results)
        if not self._crossing.watch(self.call, filter(is_dense, results)):
            for result in results:
                self._trace.table.put_fresh(result, self.origins | {TangentOrigin(False, self.call.name)})
