"""Let ZeRO step on a pass that its engine did not run, such as one `loss.backward()` through two engines.

These releases reduce gradients only at the end of `engine.backward`. The step now does so if nothing else has.
"""

from __future__ import annotations

from typing import Any, cast

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import has_known_sums
from ....views.zero import Zero
from ..engine import seams as engine_seams
from ..passes import events
from . import seams
from .gradients import open_buckets


def _probe() -> None:
    if engine_seams.POST_HOOK.exists():
        raise NotNeeded("the engine already follows a pass that it did not start")
    engine_seams.BACKWARD.expect(takes=["loss"])
    engine_seams.REDUCE.expect(uses=["overlapping_partition_gradients_reduce_epilogue"])


def _only_backward_opens_buckets() -> bool:
    return not Target(f"{seams.OPTIMIZER}.backward_prologue").exists()


def _is_plain_zero(engine: Engine) -> bool:
    return has_known_sums(engine) and hasattr(engine.optimizer, "independent_gradient_partition_epilogue")


def _open_first(original: Original, optimizer: Zero, param: Param, i: int) -> Any:
    if optimizer.contiguous_gradients and optimizer.ipg_buffer is None:
        open_buckets(optimizer)
    return original(optimizer, param, i)


def _holds_unreduced_gradients(engine: Engine) -> bool:
    """False before the boundary, or with the engine's reduction off, since the script may yet reduce them itself."""
    if not (engine.is_gradient_accumulation_boundary() and engine.enable_backward_allreduce):
        return False
    optimizer = cast(Zero, engine.optimizer)
    if optimizer.__dict__.get("use_grad_accum_attribute"):
        optimizer.fill_grad_accum_attribute()
        return any(getattr(param, "grad_accum", None) is not None for param in optimizer.param_dict.values())
    return any(param.grad is not None for param in optimizer.param_dict.values())


def _finish_pass(engine: Engine) -> None:
    if not _holds_unreduced_gradients(engine):
        return
    optimizer = cast(Zero, engine.optimizer)
    needs = {
        "divided by the accumulation steps": engine.gradient_accumulation_steps() > 1,
        "given the loss scale": engine.fp16_enabled() or optimizer.__dict__.get("torch_autocast_gradscaler"),
    }
    if missing := [what for what, is_needed in needs.items() if is_needed]:
        PATCH.acted()
        raise GradfixError(
            "the step's last backward pass did not come from this engine's backward, and before DeepSpeed 0.18.3 its "
            f"gradients cannot be {' or '.join(missing)}. Use engine.backward(loss), or a later DeepSpeed."
        )
    PATCH.changed_results()
    if engine.zero_optimization_stage() < 3:
        open_buckets(optimizer)
    engine.allreduce_gradients()


PATCH = Patch(
    id="zero-joint-backward",
    fault="ZeRO crashes, or steps on some of the gradients, after a loss.backward() through one or several engines",
    affected="<0.18.3",
    silent=True,
    changes_numbers="a backward pass that the engine did not run is reduced before the step",
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script calls loss.backward() itself, or one engine's backward trains another",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.FILL_BUCKET, _open_first, needed=_only_backward_opens_buckets),),
    listeners=(events.step_without_pass.calls(_finish_pass, concerns=_is_plain_zero),),
)
