"""Let a ZeRO-1/2 parameter get several gradients in one backward pass, as it does under reentrant checkpoints."""

from __future__ import annotations

from .....registry import Handler, Patch, Target, lazy_module
from .....views.zero import Zero, is_zenflow
from ...passes import events
from ...stage3 import seams as stage3_seams
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _reduces_in_mid_pass(optimizer: Zero) -> bool:
    return (optimizer.partition_gradients or optimizer.overlap_comm) and not is_zenflow(optimizer)


PATCH = Patch(
    id="zero-gradient-twice",
    fault='ZeRO-2 raises "Gradient computed twice" for a parameter that two reentrant checkpoints use',
    requires=("zero-bucket-order", "zero-many-backwards", "zero-failed-backward"),
    configs=({"zero_stage": (2,)},),
    only_if="a parameter is used inside a reentrant checkpoint and also in another, or outside it",
    protocol=1,
    probe=lambda: Target(f"{seams.OPTIMIZER}.reduce_ipg_grads").expect(uses=["params_already_reduced"]),
    handlers=(
        Handler(seams.ARRIVAL, _handlers.passing_on_once, concerns=_reduces_in_mid_pass, per_object=True),
        Handler(seams.END_OF_PASS, _handlers.send_repeated, concerns=_reduces_in_mid_pass),
        Handler(stage3_seams.REDUCE, _handlers.name_repeated),
    ),
    listeners=(events.pass_dropped.calls(_handlers.forget_pass),),
)
