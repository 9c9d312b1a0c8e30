"""Keep alive the autograd nodes on which ZeRO hangs its gradient hooks under torch 2.0."""

from __future__ import annotations

from typing import Any, Callable

from ....registry import Handler, Original, Patch
from ....views.graph import accumulator_of
from ....views.parameter import Param
from ....views.zero import AnyZero, Zero, replicas_of
from ... import TORCH
from ..stage3 import seams as stage3_seams
from . import seams


def _holding_the_node(original: Original, param: Param, hook: Callable[..., Any]) -> Any:
    node = accumulator_of(param)
    handle = original(param, hook)
    # The optimizer keeps the handle. A `Field` would free the node when the patch is undone, and lose the hook.
    handle.gradfix_node = node
    return handle


def _relies_on_hooks(optimizer: Zero) -> bool:
    in_hooks = optimizer.partition_gradients or optimizer.overlap_comm
    return optimizer.use_grad_accum_attribute or (in_hooks and (optimizer.cpu_offload or replicas_of(optimizer) > 1))


def _report(original: Original, optimizer: AnyZero, *args: Any, **kwargs: Any) -> Any:
    PATCH.changed_results()
    return original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="zero-lost-hooks",
    fault="under torch 2.0, ZeRO's gradient hooks never run, so gradients are not reduced or offloaded",
    affected=">=0.16.3",
    only_with=((TORCH, "<2.1"),),
    silent=True,
    changes_numbers="ZeRO's gradient hooks now run, so gradients are reduced and offloaded",
    configs=({"zero_stage": (2, 3)},),
    only_if="the job has several ranks, or offloads the optimizer",
    probe=lambda: seams.REGISTER_HOOK.expect(uses=["next_functions"], takes=["param", "hook"]),
    handlers=(
        Handler(seams.REGISTER_HOOK, _holding_the_node),
        Handler(seams.STEP, _report, concerns=_relies_on_hooks),
        Handler(stage3_seams.STEP, _report),
    ),
)
