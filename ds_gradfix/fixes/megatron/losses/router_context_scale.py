"""Make up for DDP's average over the context-parallel ranks, each of which holds a part of the routers' losses."""

from __future__ import annotations

from ....registry import NotNeeded, Patch
from ....views.megatron import ModelConfig
from .forward import loss_step
from .router_losses import expect_router, multiplying_the_scale


def _probe() -> None:
    expect_router()
    operands = loss_step().operands()
    start = operands.index("num_moe_experts")
    end = max(at for at, name in enumerate(operands) if name == "MoEAuxLossAutoScaler") + 10
    if any(str(name).startswith("cp_") or "context_parallel" in str(name) for name in operands[start:end]):
        raise NotNeeded("the schedule multiplies the routers' scale by the context-parallel size")


def _factor(config: ModelConfig) -> int:
    return 1 if config.calculate_per_token_loss else config.context_parallel_size


PATCH: Patch = Patch(
    id="megatron-router-context-scale",
    fault="the routers' losses are too small by the context-parallel size",
    affected="<0.16.0",
    silent=True,
    changes_numbers="the routers' losses grow by the context-parallel size",
    configs=({"router_loss": (True,), "context_parallel": (True,), "per_token_loss": (False,)},),
    probe=_probe,
    handlers=multiplying_the_scale(_factor, lambda: PATCH),
)
