"""Use torch's `GradScaler` for the scale alone, while somebody else unscales the gradients and decides to skip."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

from ....views.engine import Engine, is_enabled


def casts_to_fp16(engine: Engine) -> bool:
    import torch

    return is_enabled(engine, "torch_autocast_enabled", False) and engine.torch_autocast_dtype() is torch.float16


def _on_device(value: float) -> Any:
    import torch
    from deepspeed.accelerator import get_accelerator

    return torch.full((1,), value, dtype=torch.float32, device=get_accelerator().current_device_name())


def scale_of(scaler: Any) -> float:
    """Makes the host wait. It also initialises a scaler that has seen no loss, as on most stages of a pipeline."""
    return float(scaler.scale(_on_device(1.0)))


def update_scale(scaler: Any, overflow: bool) -> None:
    """A scaler learns of an overflow only from gradients that it unscales itself."""
    witness = _on_device(0.0)
    witness.grad = _on_device(math.inf if overflow else 0.0)
    scaler.unscale_(SimpleNamespace(param_groups=[{"params": [witness]}]))
    scaler.update()
