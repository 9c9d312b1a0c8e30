"""Wind up a backward pass that raised, before the next one meets its gradients in ZeRO's buckets.

That waits until the script goes on, when it is known whether the script has cleared the gradients.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...errors import GradfixError
from ._clear_watch import ClearWatch
from ._zero import PassState, listed, reduces_now, sums_of
from ._zero_discard import covers_all, discard, keeps_known_sums, parameters_of

_started: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that have seen a pass


def _buckets(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "ipg_buckets", {}).values())


def _is_halfway(optimizer: Any) -> bool:
    """Whether the pass has left more behind than plain gradients in `.grad`."""
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        return any(bucket.params for bucket in _buckets(optimizer)) or bool(vars(optimizer).get("params_in_ipg_bucket"))
    if not isinstance(optimizer, DeepSpeedZeroOptimizer):
        return False
    in_hooks = reduces_now(optimizer) and (optimizer.partition_gradients or optimizer.overlap_comm)
    return in_hooks and any(optimizer.get_param_gradient_attribute(p) is not None for p in parameters_of(optimizer))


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
    watch, sums.watch_since_failure = sums.watch_since_failure, None
    if watch is None:
        return
    certain, possible = watch.clears_among(parameters_of(optimizer))
    if not certain:
        if is_stage3:  # ZeRO-1/2 simply carries on with the same pass
            optimizer.independent_gradient_partition_epilogue()
        return
    cleared = certain | possible
    if not covers_all(optimizer, cleared):
        kept = set(parameters_of(optimizer)) - cleared
        names = listed([name for name, param in engine.module.named_parameters() if param in kept])
        raise GradfixError(
            f"a backward pass raised halfway, and the script then cleared some gradients but not those of {names}. "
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


def before_going_on(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if keeps_known_sums(engine):
        _started.add(engine.optimizer)
        _wind_up(engine)
    return original(engine, *args, **kwargs)


def note_failure(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of `torch.autograd.backward`, which every kind of pass goes through."""
    try:
        return original(*args, **kwargs)
    except BaseException:
        if torch._C._current_graph_task_id() == -1:  # not the inner pass of a reentrant checkpoint
            for optimizer in filter(_is_halfway, _started):
                sums = sums_of(optimizer)
                sums.watch_since_failure = sums.watch_since_failure or ClearWatch(optimizer.optimizer)
        raise
