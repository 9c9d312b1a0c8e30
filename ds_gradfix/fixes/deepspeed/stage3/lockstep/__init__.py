"""Stop with an error that names the parameters when ZeRO-3 ranks run different modules."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    seams.GATHER.expect(takes=["params"])
    seams.ENTER_MODULE.expect(takes=["sub_module"], uses=["_invalidate_trace"])
    seams.START_PASS.expect(uses=["assert_ints_same_as_other_ranks"])
    seams.REDUCE.expect(uses=["partition_grads", "reduce_scatter"])


PATCH = Patch(
    id="zero-stage3-lockstep",
    fault="ZeRO-3 ranks that run different modules hang, or mix the shards of different parameters",
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="the modules that run depend on the data; the patch then gives an error. To train such a job, "
    "enable zero-stage3-diverging-ranks",
    protocol=3,
    probe=_probe,
    handlers=(
        Handler(seams.INIT, _handlers.join_peers),
        Handler(seams.START_PASS, _handlers.before_pass),
        Handler(seams.ENTER_MODULE, _handlers.before_module),
        Handler(seams.GATHER, _handlers.before_gather),
        Handler(seams.READ_FROM_OUTSIDE, _handlers.before_lone_gather),
        Handler(seams.REDUCE, _handlers.before_reduce),
        Handler(seams.BEFORE_STEP, _handlers.before_step),
    ),
)
