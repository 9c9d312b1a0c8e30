"""The step of an engine without ZeRO whose losses a `GradScaler` has scaled."""

from __future__ import annotations

from typing import Any

from ....registry import Original
from ....views.engine import Engine
from .._overrides import overriding
from .scalers import casts_to_fp16, scale_of, update_scale


def scales_without_zero(engine: Engine) -> bool:
    return casts_to_fp16(engine) and engine.optimizer is engine.basic_optimizer and engine.optimizer is not None


def groups_with_other_gradients(engine: Engine) -> list[Any]:
    """The groups of other stages, shards and experts. Replicas need no asking: their gradients are reduced by now."""
    import torch.distributed as dist

    experts = engine.expert_parallel_group if engine.has_moe_layers else {}
    groups = [experts[name] for name in sorted(experts)]
    if engine.mpu is not None and engine.mp_world_size > 1:
        groups.append(engine.mpu.get_model_parallel_group())
    return [group for group in groups if dist.get_world_size(group) > 1]


def _unscale(engine: Engine, scale: float) -> bool:
    """Divide the gradients by the scale, and return whether one has overflowed on any rank."""
    import torch
    import torch.distributed as dist

    stepped = (parameter for group in engine.optimizer.param_groups for parameter in group["params"])
    sizes = [torch.zeros((), device=engine.device)]
    for parameter in dict.fromkeys((*stepped, *engine.module.parameters())):
        if parameter.grad is not None:
            values = parameter.grad._values() if parameter.grad.is_sparse else parameter.grad.detach()
            sizes.append(torch.linalg.vector_norm(values.mul_(1 / scale), dtype=torch.float32))
    overflow = torch.stack(sizes).sum().isfinite().logical_not().int()
    for group in groups_with_other_gradients(engine):
        dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
    return bool(overflow)


def step_together(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> bool:
    """Take the step with the scale removed, or skip it on every rank. Returns whether it was skipped."""
    scaler = engine.torch_autocast_z0_gradscaler
    overflow = _unscale(engine, scale_of(scaler))
    skipping = {"step": lambda: None} if overflow else {}
    with overriding(engine, torch_autocast_z0_gradscaler=None), overriding(engine.optimizer, **skipping):
        original(engine, *args, **kwargs)
    update_scale(scaler, overflow)
    return overflow
