"""Give bf16 jobs the optimizer wrapper that DeepSpeed's own check chooses for them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ....registry import Edits, Handler, NotNeeded, Original, Patch, Target
from ....views.optimizers import Bf16Optimizer
from ..engine.seams import ENGINE
from ..zero.sums import FOLLOWS_EVERY_CLEAR
from . import seams

if TYPE_CHECKING:
    import torch

# The base class reads these from 0.18.3 on, but BF16_Optimizer does not have them.
_NO_LOSS_SCALER = {"custom_loss_scaler": False, "torch_autocast_gradscaler": None}
_NEARLY_ZERO = 1e-18  # its square, which the norm of experts takes, is still a float


def _probe() -> None:
    from deepspeed.runtime import engine

    if getattr(engine, "DDP_BFLOAT16", None) != engine.BFLOAT16:
        raise NotNeeded("DDP_BFLOAT16 and BFLOAT16 differ")
    Target(f"{ENGINE}._do_optimizer_sanity_check").expect(uses=["DDP_BFLOAT16", "BFLOAT16"])
    Target(f"{ENGINE}._configure_optimizer").expect(uses=["DDP_BFLOAT16", "_configure_bf16_optimizer"])


def _install(edits: Edits) -> None:
    from deepspeed.runtime import engine
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    edits.set(engine, "DDP_BFLOAT16", "ddp_bf16")
    edits.set(BF16_Optimizer, FOLLOWS_EVERY_CLEAR, True)
    if seams.BF16_SCALE.exists():
        for name, value in _NO_LOSS_SCALER.items():
            edits.set(BF16_Optimizer, name, value)


def _skip_if_not_finite(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    """The fp16 wrapper skips such a step. BF16_Optimizer gives its norm as -1, and asserts that it is positive."""
    PATCH.changed_results()
    optimizer.overflow, optimizer._global_grad_norm = False, math.inf  # which no earlier assertion will change
    try:
        return original(optimizer, *args, **kwargs)
    except AssertionError:
        if optimizer._global_grad_norm > 0:
            raise
    optimizer.overflow, optimizer._global_grad_norm = True, math.inf
    optimizer.clear_hp_grads()
    optimizer.clear_lp_grads()
    return None


def _never_zero(original: Original, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A batch whose loss is wholly masked must pass that assertion too, and take its step."""
    norm = original(*args, **kwargs)
    return norm.masked_fill(norm == 0, _NEARLY_ZERO)


PATCH = Patch(
    id="engine-bf16-wrapper",
    fault="bf16 with fp32 sums, and bf16 pipelines, get the fp16 wrapper, which sums in bf16 and partitions nothing",
    affected=">=0.17.6,<0.18.5",
    fixed_in="0.18.5",
    install=_install,
    silent=True,
    changes_numbers="bf16 with fp32 sums really sums in fp32; its checkpoints hold BF16_Optimizer's state",
    # BF16_Optimizer is wrong without them.
    requires=("engine-bf16-reduce-order", "engine-backward-prologue", "pipeline-bf16-clip", "zero-cleared-gradients"),
    configs=({"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)},),
    probe=_probe,
    handlers=(
        Handler(seams.BF16_STEP, _skip_if_not_finite),
        Handler(seams.BF16_NORM, _never_zero),
        Handler(seams.BF16_SCALE, lambda original, optimizer, value: value),
    ),
)
