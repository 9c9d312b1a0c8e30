"""Let a ZeRO-3 parameter get several gradients in one backward pass, as it does under reentrant checkpoints.

autograd would add the second gradient to the first while another stream copies that into the bucket. So the bucket is
reduced just before, and the second gradient is then added to the partition like another micro-batch's.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Callable

from ....registry import Field, Patch
from ....views.engine import Engine
from ....views.stage3 import Stage3, reduce_buckets_holding
from ....views.wrappers import has_stage3
from ....views.zero import TILED
from ..passes import events
from ..streams.overlap import stage3_overlaps
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.REDUCE.expect(uses=["partition_grads", "ds_id"])


def _guard_from_now_on(engine: Engine) -> None:
    """Only a pass inside another can bring a second gradient, so other jobs get no hooks."""
    _GUARDS.of(engine.optimizer)


def _guard(optimizer: Stage3) -> list[Any]:
    """Leaf modules are left to zero-stage3-leaf-gradients, since ranks may use different parts of one."""
    holder = weakref.ref(optimizer)
    return [
        param.register_hook(functools.partial(_make_room, holder, weakref.ref(param)))
        for group in optimizer.fp16_groups
        for param in group
        if param.requires_grad and not hasattr(param, "ds_z3_leaf_module")
    ]


def _make_room(holder: Callable[[], Any], guarded: Callable[[], Any], gradient: torch.Tensor) -> None:
    param, optimizer = guarded(), holder()
    if param.grad is None or optimizer is None:
        return
    # An unfinished tile enters no bucket, so on one stream it may be added where stock adds it, which keeps the bits.
    if (getattr(param, TILED, True) or stage3_overlaps(optimizer)) and reduce_buckets_holding(optimizer, [param]):
        PATCH.acted()


def _remove(guards: list[Any]) -> None:
    for guard in guards:
        guard.remove()


PATCH = Patch(
    id="zero-stage3-repeated-gradient",
    fault="ZeRO-3 crashes on a parameter that two reentrant checkpoints use",
    requires=("zero-stage3-sums",),
    configs=({"zero_stage": (3,)},),
    only_if="a parameter is used inside a reentrant checkpoint and also in another, or outside it",
    protocol=1,
    probe=_probe,
    listeners=(events.nested_pass_begins.calls(_guard_from_now_on, concerns=has_stage3),),
)
_GUARDS = Field(PATCH.id, _guard, close=_remove)
