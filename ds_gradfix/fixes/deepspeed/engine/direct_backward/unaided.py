"""A direct pass through an engine without ZeRO, which DeepSpeed does not notice if it meets no output hook.

It is ordinary PyTorch, and right if it needs nothing from the engine. Otherwise the error waits until the script goes
on, since the script may clear the pass first.
"""

from __future__ import annotations

from .....errors import GradfixError
from .....registry import Field
from .....views.engine import Engine, is_enabled
from . import PATCH

UNAIDED = Field(PATCH.id, lambda engine: True)


def refuse_if_kept(engine: Engine, will_reduce: bool) -> None:
    if not UNAIDED.get(engine):
        return
    UNAIDED.drop(engine)
    needs = {
        "divided by the accumulation steps": engine.gradient_accumulation_steps() > 1,
        "given the loss scale": _scales_losses(engine),
        "averaged over the ranks": engine.seq_dp_world_size > 1 and not will_reduce,
    }
    missing = [what for what, is_needed in needs.items() if is_needed]
    if missing and any(param.grad is not None and param.grad.any() for param in engine.module.parameters()):
        PATCH.acted()
        raise GradfixError(
            "Direct calls to tensor.backward() are not supported without ZeRO: the gradients of one were not "
            f"{' or '.join(missing)}. Please use engine.backward(loss), or clear them before you go on."
        )


def _scales_losses(engine: Engine) -> bool:
    has_autocast_scaler = vars(engine).get("torch_autocast_z0_gradscaler") is not None
    return engine.fp16_enabled() or is_enabled(engine, "amp_enabled", False) or has_autocast_scaler
