"""Let a pipeline train without `steps_per_print` in its config."""

from __future__ import annotations

import sys
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from . import seams

_UNGUARDED_READS = 3  # two remainders and one division


def _probe() -> None:
    train_batch = Target(f"{seams.PIPELINE}.train_batch")
    train_batch.expect(uses=[seams.PRINT_INTERVAL.name])
    if train_batch.operands().count(seams.PRINT_INTERVAL.name) > _UNGUARDED_READS:
        raise NotNeeded("train_batch already asks whether there is an interval")


def _never_if_unset(original: Original, engine: Any) -> int:
    interval = original(engine)
    if interval is not None:
        return interval
    PATCH.acted()
    return sys.maxsize


PATCH = Patch(
    id="pipeline-print-interval",
    fault="train_batch crashes unless the config sets steps_per_print",
    affected=">=0.15.2,<0.16.5",
    configs=({"zero_stage": (0, 1)},),
    only_if="the model is a PipelineModule, and the config has no steps_per_print",
    probe=_probe,
    handlers=(Handler(seams.PRINT_INTERVAL, _never_if_unset),),
)
