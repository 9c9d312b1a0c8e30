"""What the patches of the routers' losses have in common."""

from __future__ import annotations

import importlib
from typing import Any, Callable

from ....registry import Handler, Original, Patch, Seam, Target
from ....views.megatron import ModelConfig, as_list
from ..features import expect_module
from .forward import around_loss_step, loss_step

ATTACH_Z_LOSS = Target("megatron.core.transformer.moe.router:TopKRouter.apply_z_loss")


def expect_router() -> None:
    expect_module("transformer.moe.router")
    loss_step().expect(takes=["config"], uses=["MoEAuxLossAutoScaler", "set_loss_scale", "num_moe_experts"])


def trains_router_loss(config: ModelConfig) -> bool:
    import torch

    if not getattr(config, "num_moe_experts", None) or not torch.is_grad_enabled():
        return False
    kinds: list[Any] = as_list(config.moe_router_load_balancing_type)
    weights: list[Any] = as_list(config.moe_aux_loss_coeff)
    return bool(config.moe_z_loss_coeff) or any(weight and "aux_loss" in kind for kind, weight in zip(kinds, weights))


def multiplying_the_scale(factor_for: Callable[[ModelConfig], int], patch: Callable[[], Patch]) -> tuple[Handler, ...]:
    """Handlers that correct the scale which the schedule has just set. A loop that sets its own is left alone."""

    def correct(seam: Seam, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        config = seam.by_name(args, kwargs)["config"]
        if trains_router_loss(config) and (factor := factor_for(config)) != 1:
            scaler = importlib.import_module("megatron.core.transformer.moe.moe_utils").MoEAuxLossAutoScaler
            scaler.set_loss_scale(scaler.main_loss_backward_scale * factor)
            patch().changed_results(f"the routers' losses were {factor} times too small", on_every_rank=False)
        return result

    return around_loss_step(correct)
