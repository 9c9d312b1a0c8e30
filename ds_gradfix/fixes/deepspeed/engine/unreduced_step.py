"""Without ZeRO, average the gradients at the update if nothing has, as after a pass through `engine.module`."""

from __future__ import annotations

from ....registry import Patch
from ....views.engine import Engine
from ....views.wrappers import has_bf16_optimizer, only_infers, uses_deepcompile
from ..passes import events
from ..passes.record import passes_of
from . import seams
from .lifetime import confirm_peers


def _probe() -> None:
    seams.REDUCE.expect(uses=["buffered_allreduce_fallback"])
    seams.TAKE_STEP.expect(lacks=["allreduce_gradients", "buffered_allreduce_fallback"])


def _reduces_grad(engine: Engine) -> bool:
    is_special = engine.pipeline_parallelism or uses_deepcompile(engine) or has_bf16_optimizer(engine)
    return engine.seq_dp_world_size > 1 and not (engine.zero_optimization() or is_special or only_infers(engine))


def _digest(engine: Engine) -> int:
    """Of the gradients of the parameters that all ranks hold, and so not of the experts'."""
    import torch

    held = [p.grad for p in engine.module.parameters() if p.grad is not None and getattr(p, "allreduce", True)]
    values = [each.coalesce().values() if each.is_sparse else each for each in held]
    sizes = [size.to(engine.device).double() for each in values for size in (each.sum(), each.norm())]
    return hash(tuple(torch.stack(sizes).view(torch.int64).tolist() if sizes else ())) >> 2


def _reduce_unless_alike(engine: Engine) -> None:
    """A script may have averaged them itself, and a second mean would round them."""
    if passes_of(engine).step.has_sums or not engine.enable_backward_allreduce:
        return
    from ..zero._collectives import same_on_all_ranks

    confirm_peers(engine)
    if not same_on_all_ranks([_digest(engine)], engine.seq_data_parallel_group)[0]:
        PATCH.changed_results()
        engine.allreduce_gradients()


PATCH = Patch(
    id="engine-unreduced-step",
    fault="without ZeRO, each rank steps on its own gradients after a backward pass that the engine did not run",
    silent=True,
    changes_numbers="the gradients of a backward pass that the engine did not run are averaged over the ranks",
    configs=({"zero_stage": (0,)},),
    only_if="the script calls loss.backward() itself, and then engine.step()",
    protocol=1,
    probe=_probe,
    listeners=(events.before_update.calls(_reduce_unless_alike, concerns=_reduces_grad),),
)
