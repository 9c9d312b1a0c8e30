"""The two optimizer wrappers that DeepSpeed uses for half precision without ZeRO."""

from __future__ import annotations

from typing import Any

from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

WRAPPERS = (FP16_Optimizer, FP16_UnfusedOptimizer)


def scale_of(wrapper: Any) -> float:
    """What the wrapper's next step will divide the gradients by. Later releases keep it in an object of its own."""
    return getattr(wrapper, "loss_scale_config", wrapper).cur_scale
