"""Agree on the unreached parameters inside each update, and hold them through the inner optimizer's steps."""

from __future__ import annotations

import contextlib
import weakref
from typing import AbstractSet, Any

import torch

from .....registry import Field, Original
from .....views.engine import Engine
from .....views.layout import Piece, UnknownLayout
from .....views.layout.deepspeed_masters import Optimizers
from .....views.parameter import Param
from .....views.wrappers import wrapper_of
from ...muon._update import is_muon
from ...passes.record import passes_of
from . import PATCH, steps_on_hooked_gradients
from .holding import Undo, set_aside, spans_of, withhold_gradients
from .marks import Marks


def _moves_without_gradient(optimizer: Any) -> bool:
    is_sgd = type(optimizer) is torch.optim.SGD
    return not is_sgd or any(group["momentum"] or group["weight_decay"] for group in optimizer.param_groups)


class _Keeper:
    def __init__(self, engine: Engine) -> None:
        optimizers = Optimizers(engine)
        self._engine = weakref.ref(engine)
        self.marks = Marks(optimizers.parameters())
        self.is_due = False  # the engine's update has begun, and the ranks have yet to agree
        self._unreached: frozenset[int] = frozenset()
        self._pieces: dict[int, tuple[Piece, ...]] = {}  # by the master's id, once a parameter has been unreached
        self._undo: list[Undo] = []
        # What last needed no holding, and so will not while it stays unreached, and the optimizer's states then.
        self._at_rest: tuple[frozenset[int], Any] = frozenset(), None
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers.inner]
        self._hooks += [each.register_step_post_hook(self._after_step) for each in optimizers.inner]

    def _agree(self, engine: Engine, optimizer: Any) -> None:
        """Only now, when ZeRO's own collectives have shown that the ranks are in step."""
        self.is_due = False
        unreached = self.marks.unreached_on_all_ranks(engine.seq_data_parallel_group, engine.device)
        wrapper = wrapper_of(engine.optimizer)
        if not unreached or (unreached == self._at_rest[0] and optimizer.state is self._at_rest[1]):
            self._at_rest = unreached, optimizer.state
            return
        self._unreached, self._at_rest = unreached, (unreached, optimizer.state if wrapper.is_flat else None)
        self._pieces = self._pieces or {id(master): pieces for master, pieces in wrapper.masters()}

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if (engine := self._engine()) is None:
            return
        if self.is_due:
            self._agree(engine, optimizer)
        for group in optimizer.param_groups if self._unreached else ():
            self._undo += self._hold(optimizer, group, wrapper_of(engine.optimizer).is_flat)

    def _hold(self, optimizer: Any, group: dict[str, Any], is_flat: bool) -> list[Undo]:
        decays, masters = bool(group.get("weight_decay")), [each for each in group["params"] if each.grad is not None]
        found = [
            (each, spans) for each in masters if (spans := spans_of(self._pieces.get(id(each), ()), self._unreached))
        ]
        # The ranks' parts of a flat group must keep one count of steps, and ZeRO expects each to have states.
        may_skip = not is_flat or (self.marks.are_all(self._unreached) and all(map(optimizer.state.get, masters)))
        if may_skip and not is_muon(optimizer):  # which takes a missing gradient for zeros
            return withhold_gradients(optimizer, masters if is_flat else [each for each, _ in found], decays)
        return [undo for master, spans in found for undo in set_aside(optimizer, master, spans, decays)]

    def _after_step(self, *_: Any) -> None:
        if self._undo:
            self._at_rest = frozenset(), None
        while self._undo:
            self._undo.pop()()

    def start_afresh(self) -> None:
        self.is_due, self._unreached = False, frozenset()
        self.marks.clear()

    def remove(self) -> None:
        self.marks.remove()
        for hook in self._hooks:
            hook.remove()


_KEEPER = Field(PATCH.id, _Keeper, close=_Keeper.remove)  # on `engine.optimizer`, and always `set`


def _start(engine: Engine) -> None:
    if _moves_without_gradient(wrapper_of(engine.optimizer).inner()):
        with contextlib.suppress(UnknownLayout):
            _KEEPER.set(engine.optimizer, _Keeper(engine))


def start_marking(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if steps_on_hooked_gradients(engine):
        _KEEPER.drop(engine.optimizer)  # an earlier engine's
        _start(engine)


def forget_cleared(engine: Engine, params: AbstractSet[Param]) -> None:
    if keeper := _KEEPER.get(engine.optimizer):
        keeper.marks.forget(params)


def prepare(engine: Engine) -> None:
    if (keeper := _KEEPER.get(engine.optimizer)) is None:
        _start(engine)  # for the next step
        return
    keeper.marks.follow_thawed()
    keeper.is_due = engine.pipeline_parallelism or passes_of(engine).step.has_sums  # else the ranks step apart


def start_afresh(engine: Engine, was_skipped: bool) -> None:
    if keeper := _KEEPER.get(engine.optimizer):
        keeper.start_afresh()


def copy_back_afterwards(original: Original, optimizer: Any, *args: Any) -> bool:
    """The kernel would write the model's weights before the master copy is put back."""
    keeper = _KEEPER.get(optimizer)
    return bool((keeper is None or keeper.marks.are_complete()) and original(optimizer, *args))
