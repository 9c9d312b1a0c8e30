"""Say so when DeepSpeed's own hooks would have divided a gradient twice, or not at all."""

from __future__ import annotations

from .....registry import Field, Patch
from . import MUTABLE_HOOKS
from .division import Division
from .graph import Reach

# Whether a model's outputs derive from one another. It takes a search of the whole graph, so one pass speaks for all.
_NESTED: Field[bool] = Field(MUTABLE_HOOKS.id, bool)


def report_miscount(patch: Patch, reach: Reach, division: Division) -> None:
    """After a pass with a division in force, and only if stock's hooks would have divided in it."""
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
