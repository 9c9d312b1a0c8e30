"""Wind up a backward pass that its engine never finished, before the next one meets its gradients in ZeRO's buckets.

Such a pass has raised, or came through the model from another engine. Winding up waits until the script goes on, when
it is known whether the script has cleared the gradients.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...errors import GradfixError
from ...views.clear_watch import ClearWatch
from ._zero import PassState, listed, reduces_now, sums_of
from ._zero_discard import covers_all, discard, keeps_known_sums, parameters_of

_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def _buckets(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "ipg_buckets", {}).values())


def _is_halfway(optimizer: Any, in_own_pass: bool) -> bool:
    """Whether the pass has left more behind than plain gradients in `.grad`."""
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        return any(bucket.params for bucket in _buckets(optimizer)) or bool(vars(optimizer).get("params_in_ipg_bucket"))
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return False
    in_hooks = reduces_now(optimizer) and (optimizer.partition_gradients or optimizer.overlap_comm)
    # ZeRO-1's fp32 sums are there between micro-batches too, so they say nothing about somebody else's pass.
    in_sums = in_own_pass and optimizer.use_grad_accum_attribute
    held = map(optimizer.get_param_gradient_attribute, parameters_of(optimizer))
    return (in_hooks or in_sums) and any(gradient is not None for gradient in held)


def _empty_stage3_buckets(optimizer: Any) -> None:
    for bucket in _buckets(optimizer):
        bucket.params.clear()
        bucket.elements = 0
    vars(optimizer).get("params_in_ipg_bucket", []).clear()


def _empty_stage_1_and_2_buckets(optimizer: Any) -> None:
    for bucket in _buckets(optimizer):
        bucket.clear()
    if _buckets(optimizer):
        optimizer.extra_large_param_to_reduce.clear()
    else:  # before 0.17.2 there is one bucket, in attributes of the optimizer
        optimizer.params_in_ipg_bucket, optimizer.grads_in_ipg_bucket, optimizer.elements_in_ipg_bucket = [], [], 0
        optimizer.extra_large_param_to_reduce, optimizer.ipg_bucket_has_moe_params = None, False
    optimizer.params_already_reduced[:] = [False] * len(optimizer.params_already_reduced)
    optimizer._clear_previous_reduced_grads()
    optimizer._release_ipg_buffers()


def _wind_up(engine: Any) -> None:
    optimizer = engine.optimizer
    sums, is_stage3 = sums_of(optimizer), isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3)
    watch, sums.unfinished = sums.unfinished, None
    if watch is None:
        return
    certain, possible = watch.clears_among(parameters_of(optimizer))
    if not certain:
        # ZeRO-1/2 simply carries on with the same pass. Somebody else's has been neither divided nor scaled.
        if is_stage3 and sums.own_pass_failed:
            optimizer.independent_gradient_partition_epilogue()
        return
    cleared = certain | possible
    if not covers_all(optimizer, cleared):
        kept = set(parameters_of(optimizer)) - cleared
        names = listed([name for name, param in engine.module.named_parameters() if param in kept])
        raise GradfixError(
            f"a backward pass was left unfinished, and the script cleared some gradients but not those of {names}. "
            "ZeRO cannot keep a part of such a pass: call engine.zero_grad() before you go on."
        )
    get_accelerator().synchronize()  # reductions of the failed pass may be running
    (_empty_stage3_buckets if is_stage3 else _empty_stage_1_and_2_buckets)(optimizer)
    for state in vars(optimizer).values():
        if isinstance(state, PassState):
            state.forget_pass()
    for param in cleared:
        param.grad = None  # one that was zeroed in place is still a view of the bucket
    discard(optimizer, cleared)


def note_engine(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if keeps_known_sums(engine):
        _optimizers.add(engine.optimizer)


def before_pass(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if keeps_known_sums(engine):
        _optimizers.add(engine.optimizer)  # the patch may have come after `initialize`
        _wind_up(engine)
        sums_of(engine.optimizer).in_own_pass = True
    return original(engine, *args, **kwargs)


def before_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if keeps_known_sums(engine):
        _wind_up(engine)
    return original(engine, *args, **kwargs)


def finish_pass(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Some scripts run the pass themselves, and then call `allreduce_gradients`."""
    if keeps_known_sums(engine):
        sums = sums_of(engine.optimizer)
        if sums.unfinished is not None:
            sums.unfinished.close()
        sums.unfinished = None
    return original(engine, *args, **kwargs)


def around_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of `torch.autograd.backward`, which every kind of pass goes through."""
    if not _optimizers or torch._C._current_graph_task_id() != -1:  # as in a reentrant checkpoint
        return original(*args, **kwargs)
    failed = True
    try:
        result = original(*args, **kwargs)
        failed = False
        return result
    finally:
        for optimizer in _optimizers:
            sums = sums_of(optimizer)
            in_own_pass, sums.in_own_pass = sums.in_own_pass, False
            if sums.unfinished is not None:
                continue
            if (failed or not in_own_pass) and _is_halfway(optimizer, in_own_pass):
                sums.unfinished, sums.own_pass_failed = ClearWatch(optimizer.optimizer), in_own_pass
            elif failed and sums.awaits_step:  # a clear can still drop the pass before this one
                sums.watch = sums.watch or ClearWatch(optimizer.optimizer)
