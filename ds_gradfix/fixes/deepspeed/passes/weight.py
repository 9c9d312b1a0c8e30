"""What a pass counts for: the division by the accumulation steps, and the loss scale."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from ....registry import Field, Original, Patch
from ....views.engine import Engine
from ....views.graph import as_list
from ..engine import seams
from .graph import Division, Reach
from .record import OWNER, Pass

if TYPE_CHECKING:
    from torch import Tensor


def has_graph(loss: object) -> bool:
    """Anything else is left to DeepSpeed, whose assertion says what is wrong with it."""
    return getattr(loss, "grad_fn", None) is not None


class Weight:
    """A call of `engine.backward` that is about to be made, and that patches may change."""

    def __init__(self, own: Pass, loss: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.own, self.loss, self._args, self._kwargs = own, loss, args, kwargs
        self.undo: list[Callable[[], object]] = []  # called after the pass
        self.reports: list[Callable[[], object]] = []  # called after the pass, unless it raises
        self._dtype: Any = None

    def options(self) -> dict[str, Any]:
        """The arguments after the loss, whose positions differ between releases."""
        if self._args:
            self._args, self._kwargs = (), seams.BACKWARD.by_name(self._args, self._kwargs, after=2)
        return self._kwargs

    def asks_for_division(self) -> bool:
        return bool(self.options().get("scale_wrt_gas", True))

    def widen(self, divisor: int = 1) -> None:
        """Start from a new tensor of fp32 or wider, since a loss scale need not fit in half precision."""
        import torch

        self._dtype = self._dtype or self.loss.dtype
        with torch.enable_grad():
            self.loss = self.loss.to(torch.promote_types(self.loss.dtype, torch.float32)) / divisor

    def divide_in_place_of_hooks(self, engine: Engine) -> Division:
        steps = self.own.divided_by = engine.gradient_accumulation_steps()
        self.widen(steps)
        self.options()["scale_wrt_gas"] = False
        # The engine keeps that argument, and its hooks follow it in other engines' passes too.
        self.undo.append(lambda: setattr(engine, "_scale_wrt_gas", True))
        self.own.division = Division(steps)
        return self.own.division

    def run(self, backward: Original, engine: Engine) -> Any:
        try:
            result = backward(engine, self.loss, *self._args, **self._kwargs)
        finally:
            for undo in self.undo:
                undo()
        for report in self.reports:
            report()
        return result if self._dtype is None else result.to(self._dtype)


def direct_division(engines: Sequence[Engine], reach: Reach, is_any_bypassed: bool) -> tuple[Division, int]:
    """For a direct pass through engines with equal accumulation: which hooks divide, and what to divide the loss by."""
    steps = max(engine.gradient_accumulation_steps() for engine in engines)
    if steps == 1 or (not is_any_bypassed and reach.hooks_should_divide()):
        return Division(steps, reach.hooks, alike_only=True), 1
    return Division(steps, alike_only=True), steps


@contextlib.contextmanager
def each_divided_alone(engines: Sequence[Engine]) -> Iterator[None]:
    """Divide at the parameters, where no one division of the loss suits all engines. A shared one is the newest's."""
    owners = {param: engine for engine in engines for param in engine.module.parameters() if param.requires_grad}
    with contextlib.ExitStack() as hooks:
        for param, engine in owners.items():
            if (steps := engine.gradient_accumulation_steps()) > 1:
                hooks.enter_context(param.register_hook(functools.partial(_divided, steps)))
        yield


def _divided(steps: int, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient / steps


def divided_gradients(roots: Sequence[Any], grad_tensors: Any, divisor: int) -> list[Any]:
    """The second argument of `torch.autograd.backward`."""
    import torch

    def divided(root: Any, given: Any) -> Any:
        if given is None and isinstance(root, torch.Tensor) and root.numel() == 1:
            given = torch.ones_like(root)
        return None if given is None else given / divisor

    gradients = [None] * len(roots) if grad_tensors is None else as_list(grad_tensors)
    return [*map(divided, roots, gradients), *gradients[len(roots) :]]


# Whether a model's outputs derive from one another. It takes a search of the whole graph, so one pass speaks for all.
_NESTED: Field[bool] = Field(OWNER, bool)


def report_miscount(patch: Patch, reach: Reach, division: Division) -> None:
    """After a pass in which stock's hooks would have divided: say so if they would not have done it exactly once."""
    steps = division.steps
    if reach.bypasses_hooks():
        patch.changed_results(f"gradients that bypass the engine's outputs were {steps} times too large")
    elif not division.muted <= reach.hooks.keys() or _met_nested_hooks(reach, division):
        patch.changed_results(f"gradients that pass two of the engine's outputs were {steps} times too small")


def _met_nested_hooks(reach: Reach, division: Division) -> bool:
    if len(division.muted) < 2:
        return False
    engine = next(iter(division.muted)).engine
    known = _NESTED.get(engine)
    return _NESTED.set(engine, reach.hooks_are_nested()) if known is None else known
