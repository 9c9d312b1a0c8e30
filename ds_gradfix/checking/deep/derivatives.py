"""Two ways to the tangents of a call's results. Both work on copies, at the call's real inputs."""

from __future__ import annotations

import contextlib
import math
import random
import sys
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Sequence

import torch
from torch.autograd.forward_ad import unpack_dual

from . import memory, torch_internals

Tensors = Sequence[torch.Tensor]
Tangents = List[Optional[torch.Tensor]]
Repeat = Callable[[Tensors, bool], Tensors]  # runs the call on other inputs; told whether those are widened

HALVES = (torch.float16, torch.bfloat16)
_ALIKE = 0.05  # of a result's size: well above rounding, and well below what another dropout mask does
# A step must stand out from the rounding of the inputs, and be small beside the curvature.
_STEPS = {torch.bfloat16: 2.0**-3, torch.float16: 2.0**-4.5}
_WIDE_STEP = 2.0**-8


class Randomness:
    """The state of torch's generators before a call, so that it can be repeated with the same draws."""

    def __init__(self, tensors: Tensors, generators: Sequence[torch.Generator] = ()) -> None:
        self._devices = {each.device for each in tensors if each.device.type not in ("cpu", "meta")}
        self._generators = [torch.default_generator, *generators]
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        of_devices = (getattr(torch, device.type).get_rng_state(device) for device in self._devices)
        return [*(each.get_state() for each in self._generators), *of_devices]

    def _write(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)
        for device, state in zip(self._devices, states[len(self._generators) :]):
            getattr(torch, device.type).set_rng_state(state, device)

    def was_used(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))

    def rewind(self) -> None:
        self._write(self._states)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        now = self._read()
        self.rewind()
        try:
            yield
        finally:
            self._write(now)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def norm_of(tensors: Sequence[torch.Tensor | None]) -> float:
    finite = (each.to(widened(each.dtype)).nan_to_num(0.0, 0.0, 0.0) for each in tensors if each is not None)
    return math.hypot(*(float(each.norm()) for each in finite))


def are_alike(these: Tensors, those: Tensors, share: float = _ALIKE) -> bool:
    if [each.shape for each in these] != [each.shape for each in those]:
        return False
    return norm_of([a.to(widened(a.dtype)) - b for a, b in zip(these, those)]) <= share * norm_of(those)


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Code may refuse a dtype, or forward mode, with any kind of error."""
    try:
        yield
    except Exception as error:
        if memory.is_out_of_memory(error):
            raise


def by_forward_mode(
    repeat: Repeat, inputs: Tensors, tangents: Tangents, results: Tensors, randomness: Randomness
) -> Tangents | None:
    """Exact, and keeps the real call's ties, masks and routes. None if torch has no formula."""
    is_random = randomness.was_used()
    # A GPU draws another mask for another dtype.
    for is_wide in (True, False) if is_random else (True,):
        scale = 1.0 if is_wide else norm_of(tangents) or 1.0  # against an overflow in fp16
        with attempt(), randomness.again(), torch_internals.forward_mode() as dual:
            duals = []
            for tensor, tangent in zip(inputs, tangents):
                own = tensor.to(widened(tensor.dtype) if is_wide else tensor.dtype, copy=True)
                if tangent is not None:
                    own = dual(own, (tangent if is_wide else tangent / scale).to(own.dtype, copy=True))
                duals.append(own)
            found = [unpack_dual(each) for each in repeat(duals, is_wide)]
            if [each.primal.shape for each in found] != [each.shape for each in results]:
                continue
            if not is_random or are_alike([each.primal for each in found], results):
                return [t if is_wide or t is None else t.float() * scale for _, t in found]
    return None


class Estimate(NamedTuple):
    tangents: Tangents
    uncertainty: float  # as a share of them; infinite for a function that is flat between its steps


def by_differences(
    repeat: Repeat, inputs: Tensors, tangents: Tangents, results: Tensors, randomness: Randomness
) -> Estimate | None:
    """Central differences with two steps, of which the second says how sure the first is."""
    sizes = [(norm_of([tensor]), norm_of([tangent]), tensor.numel()) for tensor, tangent in zip(inputs, tangents)]
    unit = min(((size or 0.01 * math.sqrt(count)) / moved for size, moved, count in sizes if moved), default=0.0)
    if not unit:
        return Estimate([None] * len(results), 0.0)

    def at(step: float, is_wide: bool) -> list[torch.Tensor]:
        moved = [
            (x if t is None else x.to(widened(x.dtype)).add(t, alpha=step)).to(
                widened(x.dtype) if is_wide else x.dtype, copy=True
            )
            for x, t in zip(inputs, tangents)
        ]
        with leaving_no_trace(randomness):
            return [each.to(widened(each.dtype), copy=True) for each in repeat(moved, is_wide)]

    def slopes(step: float, is_wide: bool) -> list[torch.Tensor] | None:
        ahead, behind = at(step, is_wide), at(-step, is_wide)
        # A kernel that reads fp32 as if it were bf16 raises nothing.
        is_near = are_alike([(a + b) / 2 for a, b in zip(ahead, behind)], results, share=0.5)
        return [(a - b).div_(2 * step).nan_to_num_(0.0, 0.0, 0.0) for a, b in zip(ahead, behind)] if is_near else None

    coarsest = max(_STEPS.get(each.dtype, _WIDE_STEP) for each in (*inputs, *results))
    try:
        return _surest(slopes, unit, coarsest)
    finally:
        with attempt():  # a kernel may keep something of its last call for its backward
            at(0.0, False)


def _surest(
    slopes: Callable[[float, bool], list[torch.Tensor] | None], unit: float, coarsest: float
) -> Estimate | None:
    for is_wide in (True, False) if coarsest > _WIDE_STEP else (True,):
        with attempt():
            step = unit * (_WIDE_STEP if is_wide else coarsest)
            if (near := slopes(step, is_wide)) is not None and (far := slopes(2 * step, is_wide)) is not None:
                size, spread = norm_of(near), norm_of([a - b for a, b in zip(near, far)])
                estimate = Estimate(list(near), spread / size if size else math.inf)
                # Inside, it may round to the job's precision again.
                if not is_wide or coarsest == _WIDE_STEP or estimate.uncertainty < _ALIKE:
                    return estimate
    return None


@contextlib.contextmanager
def leaving_no_trace(randomness: Randomness) -> Iterator[None]:
    """Around a repeat of code that is not torch's: it draws as it did, and compiles nothing."""
    numpy: Any = sys.modules.get("numpy")
    of_python, of_numpy = random.getstate(), numpy and numpy.random.get_state()
    try:
        with randomness.again(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        random.setstate(of_python)
        if numpy:
            numpy.random.set_state(of_numpy)
