"""The factor that an engine's gradients carry until its update."""

from __future__ import annotations

from ....views.engine import Engine
from ....views.wrappers import wrapper_of


def gradient_scale(engine: Engine) -> float:
    """With a `GradScaler` it waits for the device."""
    scaler = vars(engine).get("torch_autocast_z0_gradscaler") or vars(engine.optimizer).get("torch_autocast_gradscaler")
    return float(scaler.get_scale()) if scaler else wrapper_of(engine.optimizer).loss_scale()
