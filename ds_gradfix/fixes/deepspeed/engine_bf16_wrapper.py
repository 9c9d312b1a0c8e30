"""Give bf16 jobs the optimizer wrapper that DeepSpeed's own check chooses for them."""

from __future__ import annotations

import math
from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch

# The base class reads these from 0.18.3 on, but BF16_Optimizer does not have them.
_NO_LOSS_SCALER = {"custom_loss_scaler": False, "torch_autocast_gradscaler": None}
_NEARLY_ZERO = 1e-18  # its square, which the norm of experts takes, is still a float


def _skip_if_not_finite(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """The fp16 wrapper skips such a step. BF16_Optimizer gives its norm as -1, and asserts that it is positive."""
    optimizer.overflow, optimizer._global_grad_norm = False, None
    try:
        return original(optimizer, *args, **kwargs)
    except AssertionError:
        if optimizer._global_grad_norm is None or optimizer._global_grad_norm > 0:
            raise
    optimizer.overflow, optimizer._global_grad_norm = True, math.inf
    optimizer.clear_hp_grads()
    optimizer.clear_lp_grads()
    return None


def _never_zero(measure: Callable[..., Any]) -> Callable[..., Any]:
    """A batch whose loss is wholly masked must pass that assertion too, and take its step."""

    def measure_norm(*args: Any, **kwargs: Any) -> Any:
        norm = measure(*args, **kwargs)
        return norm.masked_fill(norm == 0, _NEARLY_ZERO)

    return measure_norm


def install(edits: Edits) -> None:
    from deepspeed.runtime import bf16_optimizer, engine
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    from ...registry.shape import expect

    if getattr(engine, "DDP_BFLOAT16", None) != engine.BFLOAT16:
        raise NotNeeded("DDP_BFLOAT16 and BFLOAT16 differ")
    expect(engine.DeepSpeedEngine, "_do_optimizer_sanity_check", uses=["DDP_BFLOAT16", "BFLOAT16"])
    expect(engine.DeepSpeedEngine, "_configure_optimizer", uses=["DDP_BFLOAT16", "_configure_bf16_optimizer"])
    edits.set(engine, "DDP_BFLOAT16", "ddp_bf16")
    edits.wrap(BF16_Optimizer, "step", _skip_if_not_finite)
    edits.set(bf16_optimizer, "get_global_norm_of_tensors", _never_zero(bf16_optimizer.get_global_norm_of_tensors))
    edits.set(BF16_Optimizer, "_gradfix_follows_every_clear", True)
    if hasattr(BF16_Optimizer, "scale_if_loss"):
        for name, value in _NO_LOSS_SCALER.items():
            edits.set(BF16_Optimizer, name, value)
        edits.wrap(BF16_Optimizer, "scale_if_loss", lambda original, optimizer, value: value)


PATCH = Patch(
    id="engine-bf16-wrapper",
    fault="bf16 with fp32 sums, and bf16 pipelines, get the fp16 wrapper, which sums in bf16 and partitions nothing",
    affected=">=0.17.6,<0.18.5",
    fixed_in="0.18.5",
    install=install,
    silent=True,
    changes_numbers="bf16 with fp32 sums really sums in fp32; its checkpoints hold BF16_Optimizer's state",
    # BF16_Optimizer is wrong without them.
    requires=("engine-bf16-reduce-order", "engine-backward-prologue", "zero-cleared-gradients"),
    configs=({"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)},),
)
