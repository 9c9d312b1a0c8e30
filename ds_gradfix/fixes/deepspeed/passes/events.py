"""What `follow` tells the patches, in the order of a step. A pass with nothing unusual in it raises few of these."""

from __future__ import annotations

import enum
from typing import AbstractSet, Callable

from ....registry import event
from ....views.engine import Engine
from ....views.parameter import Param
from ..engine import seams
from .graph import Reach
from .record import Pass
from .weight import Weight


class Next(enum.Enum):
    """What the script is about to do with the engine."""

    PASS = enum.auto()
    REDUCTION = enum.auto()
    STEP = enum.auto()


@event(seams.BACKWARD, seams.STEP)
def unfinished_pass_found(engine: Engine, following: Next, /) -> None:
    """The step holds a pass that failed, or that the engine did not end."""


@event(seams.BACKWARD, seams.REDUCE, seams.STEP)
def unclaimed_pass_found(engine: Engine, following: Next, /) -> None:
    """The step holds a direct pass that the engine took no part in."""


@event(seams.BACKWARD, seams.REDUCE)
def stock_loses_last_pass(engine: Engine, /) -> bool:
    """Asks whether stock would lose it as another begins. A patch that keeps it must let a clear drop it."""
    raise NotImplementedError


@event(seams.BACKWARD, seams.REDUCE, seams.STEP)
def sums_cleared(engine: Engine, stock_applies_them: bool, /) -> None:
    """They are about to go. Unless a patch listens, a clear drops only what stock would have lost."""


@event(seams.BACKWARD)
def clear_in_doubt(engine: Engine, /) -> None:
    """The job is about to stop for a read of `.grad` that may have been meant as a clear."""


@event(seams.BACKWARD)
def discarding(engine: Engine, params: AbstractSet[Param], /) -> None:
    """Just before anything is taken out of the sums."""


@event(seams.BACKWARD)
def pass_dropped(engine: Engine, /) -> None:
    """ZeRO's buckets have been emptied of an unfinished pass."""


@event(seams.BACKWARD)
def pass_begins(engine: Engine, /) -> None:
    """The engine has noticed a pass. It may be told twice: by `backward`, and by the prologue."""


@event(
    seams.BACKWARD,
    order=(
        "zero-stage3-sequence-mean",
        "pipeline-gas-average",
        "engine-no-sync-scale",
        "engine-fp16-loss-scale",
        "engine-accumulation-scale",
    ),
)
def weigh(engine: Engine, weight: Weight, /) -> None:
    """`engine.backward` is about to run. The last listener sees the very tensor from which the pass will start."""


@event(seams.AUTOGRAD_BACKWARD)
def foreign_pass_begins(engine: Engine, /) -> None:
    """Autograd is about to run a pass that this engine's `backward` has not started."""


@event(seams.AUTOGRAD_BACKWARD, seams.AUTOGRAD_GRAD)
def graph_retained(engine: Engine, /) -> Callable[[], None]:
    """Autograd is about to run a pass that keeps its graph. Returns what to call after it."""
    raise NotImplementedError


@event(seams.AUTOGRAD_BACKWARD)
def nested_pass_begins(engine: Engine, /) -> None:
    """Inside another, as a reentrant checkpoint's does."""


@event(seams.PROLOGUE)
def output_reached(engine: Engine, /) -> None:
    """A pass has come to the engine's outputs, or is being prepared for that."""


@event(seams.PROLOGUE)
def another_engine_let_through(engine: Engine, /) -> None:
    """While a patch listens, another engine's pass may go through one that does not support direct calls."""


@event(seams.MAKE_OUTPUT_HOOK)
def query_let_through(engine: Engine, /) -> None:
    """While a patch listens, the output hooks leave alone a pass that trains nothing."""


@event(seams.AUTOGRAD_BACKWARD)
def direct_pass_claimed(engine: Engine, ended: Pass, reach: Reach, /) -> None:
    """After it. While a patch listens, a direct pass through the engine is run as one of its own."""


@event(seams.AUTOGRAD_BACKWARD)
def pass_raised(engine: Engine, error: Exception, /) -> None:
    """A listener that knows the cause may raise an error that names it."""


@event(seams.AUTOGRAD_BACKWARD)
def unusual_pass_ended(engine: Engine, ended: Pass, /) -> None:
    """Autograd is done with a pass that has failed, or that this engine's `backward` did not start."""


@event(seams.EPILOGUE)
def before_epilogue(engine: Engine, /) -> None:
    """From 0.18.3: the engine is about to end a pass."""


@event(seams.BACKWARD)
def prologues_miscounted(engine: Engine, count: int, /) -> None:
    """Stock would have run the prologue so often. While a patch listens, `backward` runs it once, before the pass."""


@event(seams.STEP)
def step_without_pass(engine: Engine, /) -> None:
    """The engine has neither run nor reduced a pass since its last `step`."""


@event(
    seams.TAKE_STEP,
    order=(
        "engine-repeated-reduction",
        "engine-unscaled-backward",
        "engine-added-group",
        "engine-unreduced-step",
        "zero-clipping-by-hand",
        "engine-unreached-weights",
    ),
)
def before_update(engine: Engine, /) -> None:
    """The last chance to refuse the step."""


@event(
    seams.TAKE_STEP,
    order=("zero-clipping-by-hand", "engine-unreached-weights", "engine-added-group", "engine-endless-skips"),
)
def after_update(engine: Engine, was_skipped: bool, /) -> None:
    """Unless it has raised."""
