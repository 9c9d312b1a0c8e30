"""Wind up a backward pass that its engine never finished, before the next one meets its gradients in ZeRO's buckets.

Such a pass has raised, or came through the model from another engine. Winding up waits until the script goes on, when
it is known whether the script has cleared the gradients.
"""

from __future__ import annotations

import sys
from typing import Any

from deepspeed.accelerator import get_accelerator

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.engine import Engine
from .....views.graph import is_in_a_pass
from .....views.wrappers import Wrapper, wrapper_of
from .....views.wrappers.plain import loose_gradients
from ...passes import clears, events
from ...passes.events import Next
from ...passes.record import Left, Origin, Pass, Progress, passes_of
from ..names import names_in
from . import PATCH


def _versions(wrapper: Wrapper) -> list[tuple[int, int]]:
    return [(id(each), each._version) for param in wrapper.parameters() for each in loose_gradients(param)]


class _Snapshot:
    """Shows whether a pass has given the parameters any gradient. It looks at no tensor's values."""

    def __init__(self, engine: Engine) -> None:
        wrapper = wrapper_of(engine.optimizer)
        self._before, self._is_hooked = _versions(wrapper), False
        traceless = wrapper.parameters() if wrapper.sums_at_once() else ()
        self._hooks = [param.register_hook(self._note) for param in traceless if param.requires_grad]

    def _note(self, gradient: Any) -> None:
        self._is_hooked = True

    def has_changed(self, wrapper: Wrapper) -> bool:
        return self._is_hooked or _versions(wrapper) != self._before

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


_SNAPSHOT = Field(PATCH.id, _Snapshot, close=_Snapshot.close)


def before_foreign_pass(engine: Engine) -> None:
    """Wind up a cleared pass now: the engine may miss the new one too, as in a loop for Fisher information."""
    wrapper, unfinished = wrapper_of(engine.optimizer), passes_of(engine).step.left.get(Left.UNFINISHED)
    if unfinished is not None and unfinished.clears.has_emptied(p for p in wrapper.parameters() if p.requires_grad):
        wind_up(engine, Next.PASS)
    _SNAPSHOT.drop(engine)
    if not wrapper.shards_gradients():  # else the buckets show what has come
        _SNAPSHOT.of(engine)


def note_what_is_left(engine: Engine, ended: Pass) -> None:
    wrapper, step, snapshot = wrapper_of(engine.optimizer), passes_of(engine).step, _SNAPSHOT.get(engine)
    # An optimizer that has no hooks on its parameters sees another engine's pass begin, but not end.
    left_gradients = snapshot is not None and ended.progress is not Progress.SUMMED and snapshot.has_changed(wrapper)
    _SNAPSHOT.drop(engine)
    has_failed = ended.progress is Progress.FAILED
    own_has_failed = has_failed and ended.is_noticed
    # With reentrant checkpoints, DeepSpeed can end another engine's pass too early.
    is_finished = ended.is_noticed and not (has_failed or left_gradients or ended.origin is Origin.ANOTHER_ENGINE)
    if is_finished or Left.UNFINISHED in step.left:
        return
    if wrapper.is_halfway(own_has_failed):
        step.leave(Left.UNFINISHED, ended, wrapper.inner())
    elif left_gradients or (has_failed and step.can_drop_pass) or (own_has_failed and not wrapper.shards_gradients()):
        clears.watch_stray_pass(engine, step)
        if own_has_failed and wrapper.wipes_grad:
            step.has_failed_pass_in_grad = step.keeps_more_than_stock = True


def wind_up(engine: Engine, following: Next) -> None:
    wrapper, step = wrapper_of(engine.optimizer), passes_of(engine).step
    if step.has_failed_pass_in_grad:
        step.has_failed_pass_in_grad = False
        PATCH.acted()
        wrapper.finish_pass()
    if (unfinished := step.take(Left.UNFINISHED)) is None:
        return
    cleared, doubtful = unfinished.clears.clears_among(wrapper.parameters)
    moved = {param: doubtful[param] for param in wrapper.moved_by_unfinished_pass(doubtful)}
    if moved and (cleared or following is Next.PASS):
        PATCH.acted()
        raise clears.doubtful_read(engine, moved)
    if cleared:
        PATCH.acted()
        _drop(engine, cleared | set(doubtful))  # the latter have no gradient anywhere
    # A pass that the engine has not noticed is neither divided nor scaled, and so cannot count.
    elif not wrapper.carries_on and unfinished.ended.is_noticed and unfinished.ended.progress is Progress.FAILED:
        PATCH.acted()
        wrapper.finish_pass()


def _drop(engine: Engine, cleared: set[Any]) -> None:
    wrapper = wrapper_of(engine.optimizer)
    if not wrapper.covers_all(cleared):
        names = names_in(engine.module, set(wrapper.parameters()) - cleared)
        raise GradfixError(
            f"a backward pass was left unfinished, and the script cleared some gradients but not those of {names}. "
            "ZeRO cannot keep a part of such a pass: call engine.zero_grad() before you go on."
        )
    get_accelerator().synchronize()  # reductions of the failed pass may be running
    wrapper.empty_buckets()
    for forget_pass in events.pass_dropped.of(engine):
        forget_pass(engine)
    clears.drop_with_gradients(engine, passes_of(engine).step, cleared)


def forget_users(original: Original, gathering: Any, *exception: Any) -> Any:
    """ZeRO-3 counts some weights of a pass as in use until the step, and asserts if a script's gather releases one."""
    if gathering.enabled and not is_in_a_pass() and not _is_in_a_module():
        for param in gathering.params:
            if param.ds_active_sub_modules:
                PATCH.acted()
                param.ds_active_sub_modules.clear()
    return original(gathering, *exception)


def _is_in_a_module() -> bool:
    stack = getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", ())
    return len(stack) > 1  # the model itself stays at the bottom
