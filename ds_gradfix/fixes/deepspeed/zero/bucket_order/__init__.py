"""Make every ZeRO-1/2 rank fill its buckets with the same parameters in the same order."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .....views.engine import Engine
from .....views.wrappers import as_zero12
from .....views.zero import Zero, is_zenflow, replicas_of
from ...passes import events
from .. import seams
from ..events import repeats_found

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    seams.ARRIVAL.expect(takes=["param", "i"], uses=[seams.FILL_BUCKET.name])
    seams.FILL_BUCKET.expect(uses=["reduce_bucket_size", "reduce_ipg_grads"])
    seams.END_OF_PASS.expect(uses=["independent_gradient_partition_epilogue"])


def _needs_an_order(optimizer: Zero) -> bool:
    # Even alone, ZeRO-1 with overlap overlooks a gradient that the last micro-batch does not add to.
    overlooks = optimizer.overlap_comm and not optimizer.partition_gradients
    return not is_zenflow(optimizer) and (overlooks or replicas_of(optimizer) > 1)


def _has_an_order(engine: Engine) -> bool:
    optimizer = as_zero12(engine.optimizer)
    return optimizer is not None and _needs_an_order(optimizer)


PATCH = Patch(
    id="zero-bucket-order",
    fault="ZeRO-1/2 ranks that use different parameters, or another order, sum unrelated gradients or hang",
    silent=True,
    changes_numbers="ZeRO-1/2 ranks that use different parameters, or another order, no longer mix up their gradients",
    configs=({"zero_stage": (1, 2)},),
    only_if="the parameters that get a gradient, or their order, depend on the data",
    protocol=4,
    probe=_probe,
    handlers=(
        Handler(seams.ARRIVAL, _handlers.waiting_for_turn, concerns=_needs_an_order, per_object=True),
        Handler(seams.END_OF_PASS, _handlers.send_the_rest, concerns=_needs_an_order),
        Handler(seams.STEP, _handlers.compare_after_step, concerns=_needs_an_order),
    ),
    listeners=(
        events.output_reached.calls(_handlers.take_a_place, concerns=_has_an_order),
        events.pass_dropped.calls(_handlers.forget_pass),
        repeats_found.calls(_handlers.expect_last, concerns=_needs_an_order),
    ),
)
