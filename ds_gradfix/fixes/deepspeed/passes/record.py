"""The one record of where an engine is: the pass that is running, and what earlier ones have left for the update."""

from __future__ import annotations

import enum
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from ....registry import Field
from ....views.engine import Engine
from ....views.wrappers import has_known_sums, wrapper_of
from .graph import Division
from .habits import Habits

if TYPE_CHECKING:
    from ....views.clear_watch import ClearWatch

OWNER = "backward-pass"


class Origin(enum.Enum):
    OWN = enum.auto()  # this engine's `backward`
    DIRECT = enum.auto()  # the script's `loss.backward()`, which may have nothing to do with the engine
    ANOTHER_ENGINE = enum.auto()
    PIPELINE = enum.auto()  # the schedule of an engine that is one


class Progress(enum.Enum):
    RUNNING = enum.auto()
    UNREDUCED = enum.auto()  # autograd is done, and the engine has not ended the pass
    SUMMED = enum.auto()
    FAILED = enum.auto()


class Pass:
    """One backward pass, as one engine sees it. Every live engine gets one, since any pass may reach it."""

    def __init__(self, origin: Origin, thread: int | None = None) -> None:
        self.origin, self.progress = origin, Progress.RUNNING
        self.thread = thread  # on which this engine's `backward` was called, if it was
        self.roots: Any = None  # while autograd runs
        self.is_noticed = False  # the engine knows that the pass has begun
        self.will_reduce = False  # and will reduce its gradients at its end
        self.stays_in_grad = False  # nothing will end the pass, so ZeRO must not take its gradients
        self.has_prologue = False  # it has been run ahead, and the output hooks must not repeat it
        self.skipped_prologues = 0
        self.division: Division | None = None  # without one, all output hooks divide, as on stock
        self.divided_by = 1  # what the plugin has divided the loss by
        self.scaled_by: Sequence[Engine] = ()  # while autograd runs: other engines whose loss scale it may carry
        self.versions: list[int] = []  # of the gradients that a bare pass has left
        self.follows_a_clear = False  # one that the sums have not had yet

    def notice(self, engine: Engine) -> None:
        self.is_noticed, self.will_reduce, self.stays_in_grad = True, engine.enable_backward_allreduce, False

    def is_plain_pytorch(self) -> bool:
        """So far no engine has a part in it."""
        return self.origin is Origin.DIRECT and not self.is_noticed


class Left(enum.Enum):
    """Why the fate of a pass waits until the script shows whether it clears the gradients."""

    UNFINISHED = enum.auto()  # it stopped with gradients in ZeRO's buckets
    BARE = enum.auto()  # it went through `engine.module`, past the engine
    UNSCALED = enum.auto()  # it lacks the loss scale


class LeftPass(NamedTuple):
    ended: Pass
    clears: ClearWatch  # since its end


class Step:
    """The passes since the last update."""

    def __init__(self) -> None:
        self.has_sums = False  # the engine has ended a pass
        self.clears: ClearWatch | None = None  # since the last such pass, for as long as a clear would drop it
        self.is_between_micro_batches = False  # while `clears` is open
        self.follows_an_update = False  # so that there is nothing to drop
        self.had_no_clear_between = False  # before the present micro-batch, which may yet bring one
        self.shared_drops: list[str] = []  # which the other ranks must have made too
        self.can_drop_pass = False  # as `clears`, but it lasts through the next pass, in case that fails
        self.left: dict[Left, LeftPass] = {}
        self.has_failed_pass_in_grad = False  # of a wrapper that would wipe it
        self.has_unaided_pass = False  # a direct one, through an engine that does not support those
        self.has_unscaled_sums = False
        self.keeps_more_than_stock = False  # a patch holds gradients where a clear would have reached them on stock

    def leave(self, why: Left, ended: Pass, inner_optimizer: object) -> None:
        from ....views.clear_watch import ClearWatch

        self.take(why)
        self.left[why] = LeftPass(ended, ClearWatch(inner_optimizer))

    def take(self, why: Left) -> LeftPass | None:
        if (left := self.left.pop(why, None)) is not None:
            left.clears.close()
        return left

    def stop_watching_sums(self) -> None:
        if self.clears is not None:
            self.clears.close()
        self.clears, self.can_drop_pass, self.follows_an_update = None, False, False

    def close(self) -> None:
        self.stop_watching_sums()
        for why in list(self.left):
            self.take(why)


class Passes:
    """An engine and its wrapped optimizer share one."""

    def __init__(self) -> None:
        self.running: Pass | None = None
        self.step = Step()
        # The engine's `micro_steps` at the last of each:
        self.last_forward: int | None = None
        self.last_backward: int | None = None
        self.last_reduction: int | None = None
        # What the script has shown of its ways:
        self.trains_bare = self.reduces_by_hand = False
        self.habits = Habits()
        self.has_known_sums = False
        self.engine_id = self.optimizer_id = 0

    def roots_of_reducing_pass(self) -> Any:
        """None unless the end of the running pass will be the end of this optimizer's."""
        return self.running.roots if self.running is not None and self.running.will_reduce else None


_live: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()  # oldest first


def _follow(engine: Engine) -> Passes:
    passes = OF_OPTIMIZER.of(engine.optimizer) if wrapper_of(engine.optimizer).wraps else Passes()
    passes.engine_id, passes.optimizer_id = id(engine), id(engine.optimizer)
    passes.has_known_sums, _live[id(engine)] = has_known_sums(engine), engine
    return passes


def _forget(passes: Passes) -> None:
    passes.step.close()
    _live.pop(passes.engine_id, None)


OF_OPTIMIZER = Field(OWNER, lambda optimizer: Passes())
_OF_ENGINE = Field(OWNER, _follow, close=_forget)


def passes_of(engine: Engine) -> Passes:
    passes = _OF_ENGINE.of(engine)
    if passes.optimizer_id == id(engine.optimizer):
        return passes
    _OF_ENGINE.drop(engine)  # the script has given it another optimizer
    return _OF_ENGINE.of(engine)


def live_engines() -> list[Engine]:
    return [engine for reference in _live.valuerefs() if (engine := reference()) is not None]
