"""Wind up a backward pass that its engine never finished, before the next one meets its gradients in ZeRO's buckets.

Such a pass has raised, or came through the model from another engine. Winding up waits until the script goes on, when
it is known whether the script has cleared the gradients.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable, Iterable

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.clear_watch import ClearWatch
from .....views.engine import Engine
from .....views.stage3 import Stage3, unreduced_in_leaves
from .....views.zero import Zero, buckets_of, reduces_in_hooks
from .._discard import covers_all, discard, in_sums, keeps_known_sums, parameters_of, shards_gradients
from ..doubtful_reads import doubtful_read
from ..names import names_in
from ..sums import SUMS
from . import PATCH
from .reach import Reach


class _Passes:
    """Those of one optimizer. Any backward pass of the process may reach it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self.engine: Callable[[], Engine | None] = lambda: None
        self.unfinished: ClearWatch | None = None  # since a pass that the engine did not finish
        self.in_own_pass = self.own_pass_failed = self.has_ended = False
        self._is_another_engines = False
        self.left_in_grad = False  # what a failed pass has given BF16_Optimizer, which the next one would wipe
        self._reach: Reach | None = None
        self._roots: Any = None
        self._reduces = False
        _followed[:] = [*(passes for passes in _followed if passes.optimizer() is not None), self]

    def forget_unfinished(self) -> None:
        if self.unfinished is not None:
            self.unfinished.close()
        self.unfinished = None

    def close(self) -> None:
        self.forget_unfinished()
        self.optimizer = lambda: None

    def note_start(self, is_an_engines: bool, roots: Any) -> None:
        """`is_an_engines` says that some engine's `backward` has started the pass."""
        optimizer, self.has_ended, self._roots = self.optimizer(), False, roots
        self._is_another_engines = is_an_engines and not self.in_own_pass
        if optimizer is None:
            return
        sums = SUMS.of(optimizer)
        if self.in_own_pass:
            sums.roots = roots if self._reduces else None
        else:
            sums.is_unnoticed, sums.is_bare = is_an_engines, not is_an_engines
            self._reach = None if shards_gradients(optimizer) else Reach(optimizer)

    def note_own_pass(self, engine: Engine) -> None:
        """Before the pass starts, or as it reaches the engine's output."""
        self.in_own_pass, self._reduces = True, engine.enable_backward_allreduce
        sums = SUMS.of(engine.optimizer)
        sums.is_unnoticed = sums.is_bare = False
        sums.roots = self._roots if self._reduces else None

    def note_end(self, failed: bool) -> None:
        in_own_pass, reach, self.in_own_pass, self._reach = self.in_own_pass, self._reach, False, None
        optimizer, self._roots = self.optimizer(), None
        if optimizer is None:
            return
        sums = SUMS.of(optimizer)
        sums.is_unnoticed, sums.is_bare, sums.roots = False, False, None
        # An optimizer that has no hooks on its parameters sees another engine's pass begin, but not end.
        was_reached = reach is not None and reach.finish(optimizer) and not self.has_ended
        if self.unfinished is not None or (in_own_pass and not (failed or was_reached or self._is_another_engines)):
            return
        # With reentrant checkpoints, DeepSpeed can end another engine's pass too early.
        if _is_halfway(optimizer, failed and in_own_pass):
            self.unfinished, self.own_pass_failed = ClearWatch(optimizer.optimizer), failed and in_own_pass
            return
        # A clear can still drop this pass, and the one before it.
        if was_reached or (failed and (sums.awaits_step or (in_own_pass and not shards_gradients(optimizer)))):
            sums.watch = sums.watch or ClearWatch()
            sums.watch.follow(optimizer.optimizer)
            self.left_in_grad |= failed and in_own_pass and isinstance(optimizer, BF16_Optimizer)


_followed: list[_Passes] = []
_PASSES = Field(PATCH.id, _Passes, close=_Passes.close)


def _is_halfway(optimizer: Any, in_own_pass: bool) -> bool:
    """Whether the pass has left more behind than plain gradients in `.grad`."""
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        in_buckets = [bucket.params for bucket in buckets_of(optimizer)] or [optimizer.params_in_ipg_bucket]
        return any(in_buckets) or bool(unreduced_in_leaves(optimizer))
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return False
    # ZeRO-1's fp32 sums are there between micro-batches too, so they say nothing about somebody else's pass.
    in_sums = in_own_pass and optimizer.use_grad_accum_attribute
    held = map(optimizer.get_param_gradient_attribute, parameters_of(optimizer))
    return (reduces_in_hooks(optimizer) or in_sums) and any(gradient is not None for gradient in held)


def _empty_stage3_buckets(optimizer: Stage3) -> None:
    for bucket in buckets_of(optimizer):
        bucket.params.clear()
        bucket.elements = 0
    vars(optimizer).get("params_in_ipg_bucket", []).clear()


def _empty_stage_1_and_2_buckets(optimizer: Zero) -> None:
    for bucket in buckets_of(optimizer):
        bucket.clear()
    if buckets_of(optimizer):
        optimizer.extra_large_param_to_reduce.clear()
    else:  # before 0.17.2 there is one bucket, in attributes of the optimizer
        optimizer.params_in_ipg_bucket, optimizer.grads_in_ipg_bucket, optimizer.elements_in_ipg_bucket = [], [], 0
        optimizer.extra_large_param_to_reduce, optimizer.ipg_bucket_has_moe_params = None, False
    optimizer.params_already_reduced[:] = [False] * len(optimizer.params_already_reduced)
    optimizer._clear_previous_reduced_grads()
    optimizer._release_ipg_buffers()


def _moved(optimizer: Any, params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose gradient may have left `.grad`, in the unfinished pass or before it."""
    has_reduced = any(getattr(optimizer, "params_already_reduced", [True]))
    is_apart = has_reduced or getattr(optimizer, "use_grad_accum_attribute", False)
    return [param for param in params if param.requires_grad] if is_apart else in_sums(optimizer, params)


def _wind_up(engine: Engine, before_a_pass: bool) -> None:
    optimizer = engine.optimizer
    passes, is_stage3 = _PASSES.of(optimizer), isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3)
    if passes.left_in_grad:
        passes.left_in_grad = False
        PATCH.acted()
        optimizer.update_hp_grads(clear_lp_grads=True)
    watch, passes.unfinished = passes.unfinished, None
    if watch is None:
        return
    cleared, doubtful = watch.clears_among(parameters_of(optimizer))
    moved = {param: doubtful[param] for param in _moved(optimizer, doubtful)}
    if moved and (cleared or before_a_pass):
        PATCH.acted()
        raise doubtful_read(engine.module, moved)
    if not cleared:
        # ZeRO-1/2 simply carries on with the same pass. Somebody else's has been neither divided nor scaled.
        if is_stage3 and passes.own_pass_failed:
            PATCH.acted()
            optimizer.independent_gradient_partition_epilogue()
        return
    PATCH.acted()
    cleared |= set(doubtful)  # which have no gradient anywhere
    if not covers_all(optimizer, cleared):
        names = names_in(engine.module, set(parameters_of(optimizer)) - cleared)
        raise GradfixError(
            f"a backward pass was left unfinished, and the script cleared some gradients but not those of {names}. "
            "ZeRO cannot keep a part of such a pass: call engine.zero_grad() before you go on."
        )
    get_accelerator().synchronize()  # reductions of the failed pass may be running
    (_empty_stage3_buckets if is_stage3 else _empty_stage_1_and_2_buckets)(optimizer)
    for forget_pass in SUMS.of(optimizer).on_lost_pass:
        forget_pass()
    for param in cleared:
        param.grad = None  # one that was zeroed in place is still a view of the bucket
    SUMS.of(optimizer).stop_watching()  # or the same clear would count twice here, and once on a peer whose pass ended
    discard(optimizer, cleared)


def _wind_up_if_cleared(passes: _Passes, watch: ClearWatch) -> None:
    """Before a pass that the engine may not notice either, as in a loop that takes Fisher information."""
    if (engine := passes.engine()) is not None:
        trained = (param for param in parameters_of(engine.optimizer) if param.requires_grad)
        if watch.cleared_all or (watch.cleared and {*watch.cleared, *watch.found_absent}.issuperset(map(id, trained))):
            _wind_up(engine, before_a_pass=True)


def note_engine(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if keeps_known_sums(engine):
        _PASSES.of(engine.optimizer).engine = weakref.ref(engine)


def before_pass(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if keeps_known_sums(engine):
        _wind_up(engine, before_a_pass=True)
        _PASSES.of(engine.optimizer).note_own_pass(engine)
    return original(engine, *args, **kwargs)


def around_step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    if not keeps_known_sums(engine):
        return original(engine, *args, **kwargs)
    _wind_up(engine, before_a_pass=False)
    result = original(engine, *args, **kwargs)
    _PASSES.of(engine.optimizer).in_own_pass = False  # a step that reduces runs a prologue, and no pass ends it
    return result


def finish_pass(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """Some scripts run the pass themselves, and then call `allreduce_gradients`."""
    if passes := _PASSES.get(engine.optimizer):
        passes.forget_unfinished()
    return original(engine, *args, **kwargs)


def end_pass(original: Original, engine: Engine) -> Any:
    if passes := _PASSES.get(engine.optimizer):
        passes.has_ended = True
    return original(engine)


def forget_users(original: Original, gathering: Any, *exception: Any) -> Any:
    """Until its step, ZeRO-3 counts some weights of a pass as in use, and asserts that none such is released."""
    if gathering.enabled and torch._C._current_graph_task_id() == -1 and not _is_in_a_module():
        for param in gathering.params:
            if param.ds_active_sub_modules:
                PATCH.acted()
                param.ds_active_sub_modules.clear()
    return original(gathering, *exception)


def _is_in_a_module() -> bool:
    stack = getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", ())
    return len(stack) > 1  # the model itself stays at the bottom


def around_backward(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `torch.autograd.backward`, which every kind of pass goes through."""
    if not _followed or torch._C._current_graph_task_id() != -1:  # as in a reentrant checkpoint
        return original(tensors, *args, **kwargs)
    is_an_engines = len(_followed) > 1 and any(passes.in_own_pass for passes in _followed)
    roots = tensors if isinstance(tensors, (torch.Tensor, list, tuple)) else None  # an iterator can be read only once
    for passes in _followed:
        if passes.unfinished is not None:
            _wind_up_if_cleared(passes, passes.unfinished)
        passes.note_start(is_an_engines, roots)
    failed = True
    try:
        result = original(tensors, *args, **kwargs)
        failed = False
        return result
    finally:
        for passes in _followed:
            passes.note_end(failed)
