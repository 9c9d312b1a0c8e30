"""Let ZeRO-3 ranks run different modules, by having each serve the gathers and reductions of the others."""

from __future__ import annotations

import functools
from typing import Any

from .....registry import Edits, Handler, Patch, Target, lazy_module
from .....registry.lazy import loaded
from ...checkpoint import seams as checkpoint_seams
from ...engine import seams as engine_seams
from ...passes import events
from .. import seams as stage3_seams
from . import seams

_handlers, _foreign, _orders = (lazy_module(f"{__name__}.{name}") for name in ("handlers", "foreign", "orders"))
_COMPARE_ORDERS = "assert_ints_same_as_other_ranks"


def _probe() -> None:
    stage3_seams.GATHER.expect(starts_with=["self", "params", "forward"])
    Target(f"{stage3_seams.GATHER.path}_").expect(
        uses=[f"_PartitionedParameterCoordinator__{name}" for name in ("inflight_param_registry", "n_available_params")]
    )
    stage3_seams.START_PASS.expect(uses=[_COMPARE_ORDERS])
    seams.GATHER_DIRECTLY.expect(starts_with=["self", "param_list", "async_op"])
    stage3_seams.REDUCE.expect(
        uses=["_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads", "partition_grads", "reduce_scatter"]
    )
    stage3_seams.EPILOGUE.expect(uses=[stage3_seams.REDUCE.name])


_load_once = functools.lru_cache(maxsize=None)(loaded)


def _collective(name: str, *args: Any, **kwargs: Any) -> Any:
    return _load_once(_foreign.serve_until_all_call)(name, *args, **kwargs)


def _let_orders_differ(edits: Edits) -> None:
    """Each rank records its own order of modules, so the coordinator must not compare them. Other callers still do."""
    from deepspeed.runtime.zero import partitioned_param_coordinator as module

    edits.set(module, _COMPARE_ORDERS, lambda numbers: None)


PATCH = Patch(
    id="zero-stage3-diverging-ranks",
    fault="ZeRO-3 cannot train when ranks run different modules, as with text-only batches or idle experts",
    silent=True,
    requires=("zero-stage3-sums",),
    replaces=("zero-stage3-lockstep",),
    default=False,
    configs=({"zero_stage": (3,)},),
    only_if="the modules that run, or the number of passes, depend on a rank's data",
    protocol=2,
    probe=_probe,
    install=_let_orders_differ,
    handlers=(
        Handler(engine_seams.INIT, _handlers.join_team),
        Handler(stage3_seams.GATHER, _handlers.gather_for_modules),
        Handler(seams.GATHER_DIRECTLY, _handlers.gather_directly),
        Handler(stage3_seams.REDUCE, _handlers.reduce_bucket),
        Handler(stage3_seams.EPILOGUE, _handlers.end_pass),
        Handler(stage3_seams.ZERO_GRAD, _handlers.note_clear),
        Handler(stage3_seams.STEP, _handlers.step_together),
        Handler(seams.READ_GRADIENT, _handlers.read_together),
        Handler(checkpoint_seams.LOAD, _handlers.load_together),
        Handler(seams.DESTROY_GROUP, _handlers.leave_first),
        Handler(stage3_seams.START_PASS, _orders.start_pass),
        Handler(stage3_seams.READ_FROM_OUTSIDE, _orders.forget_outdated),
        *(Handler(seam, functools.partial(_collective, seam.name)) for seam in seams.COLLECTIVES),
    ),
    listeners=(events.discarding.calls(_handlers.discard_together),),
)
