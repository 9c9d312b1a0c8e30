"""Carry the autocast of a forward pass over to its recomputation."""

from __future__ import annotations

import functools
from typing import Any, Callable


def present_autocast() -> Callable[[], Any] | None:
    """A function that enters the autocast that is on now, or None if none is."""
    import torch
    from deepspeed.accelerator import get_accelerator

    device = get_accelerator().device_name()
    if hasattr(torch, "get_autocast_dtype"):
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    elif device == "cpu":
        dtype = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    else:
        dtype = torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return None if dtype is None else functools.partial(torch.autocast, device, dtype)
