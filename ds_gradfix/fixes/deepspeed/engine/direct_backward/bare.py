"""A direct pass through `engine.module`, which meets none of the engine's outputs.

It is ordinary PyTorch: scripts take saliency maps and Fisher information so, also on one rank alone. Only a `step`
that finds its gradients still there shows that the script trains in this way.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.clear_watch import ClearWatch
from .....views.engine import Engine
from .....views.optimizers import as_bf16_optimizer
from ...zero._discard import discard, divide_sums, keeps_known_sums, parameters_of
from ...zero.sums import SUMS
from . import PATCH
from .passes import as_engine_backward
from .unaided import refuse_if_kept


class _BarePass(NamedTuple):
    watch: ClearWatch
    divisor: float  # what its gradients still have to be divided by


class _History:
    def __init__(self, engine: Engine) -> None:
        self.trains_bare = self.reduces_by_hand = False
        self.last_own_pass = -1  # the micro-step
        self.has_sums = False  # of the engine's own passes, since the last update
        self.follows_a_clear = False  # the last bare pass came after a clear that those sums have not had yet


_HISTORY = Field(PATCH.id, _History)
_WAITING: Field[_BarePass] = Field(PATCH.id, lambda engine: _BarePass(ClearWatch(), 1), lambda bare: bare.watch.close())


def is_engines_own(engine: Engine) -> bool:
    """Whether the script has shown that a pass through the bare module trains this engine."""
    return engine._manual_backward_expected or (_HISTORY.of(engine).trains_bare and engine.module.training)


def keep_local(engine: Engine) -> None:
    """For the pass that is about to run. ZeRO-1/2 would otherwise involve the other ranks once a bucket is full."""
    if keeps_known_sums(engine) and not _HISTORY.of(engine).reduces_by_hand:
        _drop_if_cleared(engine)
        history, sums = _HISTORY.of(engine), SUMS.of(engine.optimizer)
        watch = sums.watch if history.has_sums else None
        history.follows_a_clear = watch is not None and watch.has_seen_a_clear_of(parameters_of(engine.optimizer))
        sums.keep_pass_in_grad()


def _drop_if_cleared(engine: Engine) -> None:
    """The bare pass before this one. If that waited for the step, the clear would take this pass too."""
    bare = _WAITING.get(engine)
    if bare is None or _HISTORY.of(engine).has_sums or not (bare.watch.cleared_all or bare.watch.cleared):
        return
    cleared = bare.watch.clears_among(parameters_of(engine.optimizer)).certain
    if cleared:
        SUMS.of(engine.optimizer).stop_watching()
        discard(engine.optimizer, cleared)
    for param in cleared:
        param.grad = None


def note_bare_pass(engine: Engine, divided_by: int) -> None:
    # From 0.18.5 a gradient's hook takes the pass for a later part of the last one, which nothing would end.
    getattr(engine.optimizer, "exit_backward", bool)()
    if keeps_known_sums(engine):
        _WAITING.drop(engine)
        watch = ClearWatch(engine.optimizer.optimizer)
        _WAITING.set(engine, _BarePass(watch, engine.gradient_accumulation_steps() / divided_by))


def _take_if_kept(engine: Engine) -> _BarePass | None:
    bare = _WAITING.get(engine)
    is_kept = bare is not None and not bare.watch.clears_among(engine.module.parameters()).certain
    _WAITING.drop(engine)
    return bare if is_kept else None


def _refusal(why: str) -> GradfixError:
    PATCH.acted()
    return GradfixError(
        f"a loss.backward() went through engine.module, past the engine, {why}. To train on its gradients, use "
        "engine.backward(loss) or engine.scale(loss).backward(). To drop them, call engine.zero_grad()."
    )


def forget_bare_pass(engine: Engine) -> None:
    """Before one of the engine's own. What the script has left in `.grad` counts as it is, as in PyTorch."""
    if _take_if_kept(engine) and as_bf16_optimizer(engine.optimizer) is not None:
        raise _refusal("and the next pass would wipe its gradients")


def before_own_pass(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    refuse_if_kept(engine, will_reduce=True)
    forget_bare_pass(engine)
    return original(engine, *args, **kwargs)


def note_end_of_pass(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """Or a reduction that the script has asked for."""
    refuse_if_kept(engine, will_reduce=True)
    history = _HISTORY.of(engine)
    history.reduces_by_hand |= _WAITING.get(engine) is not None
    _WAITING.drop(engine)
    history.last_own_pass, history.has_sums = engine.micro_steps, True
    return original(engine, *args, **kwargs)


def before_step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    refuse_if_kept(engine, will_reduce=False)
    if bare := _take_if_kept(engine):
        _train_on(engine, bare.divisor)
    _HISTORY.of(engine).has_sums &= not engine.is_gradient_accumulation_boundary()
    return original(engine, *args, **kwargs)


def _train_on(engine: Engine, divisor: float) -> None:
    history = _HISTORY.of(engine)
    if history.last_own_pass == engine.micro_steps and engine.seq_dp_world_size > 1:
        raise _refusal("after the engine's own last pass, so the other ranks may not have run it")
    if history.follows_a_clear:
        raise _refusal("and its gradients cannot be told from those of a pass that the script had cleared")
    if divisor != 1 and (history.has_sums or engine.is_gradient_accumulation_boundary()):
        raise _refusal("and its gradients can no longer be divided by the accumulation steps")
    PATCH.changed_results("a backward pass that met none of the engine's outputs was not reduced")
    if as_bf16_optimizer(engine.optimizer) is not None:  # whose prologue wipes `.grad`
        engine.optimizer.update_hp_grads(clear_lp_grads=True)
    as_engine_backward([engine], lambda: None)
    if divisor != 1:
        divide_sums(engine.optimizer, divisor)
    history.trains_bare = True
