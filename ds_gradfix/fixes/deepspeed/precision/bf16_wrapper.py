"""Give bf16 jobs the optimizer wrapper that DeepSpeed's own check chooses for them."""

from __future__ import annotations

from typing import Any

from ....registry import Edits, Handler, NotNeeded, Original, Patch, Target
from ....views.optimizers import FOLLOWS_EVERY_CLEAR, Bf16Optimizer
from ....views.wrappers import has_bf16_optimizer
from ..engine.seams import ENGINE
from ..passes import events
from . import seams

# The base class reads these from 0.18.3 on, but BF16_Optimizer does not have them.
_NO_LOSS_SCALER = {"custom_loss_scaler": False, "torch_autocast_gradscaler": None}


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


def _report(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    PATCH.changed_results()
    return original(optimizer, *args, **kwargs)


PATCH = Patch(
    id="engine-bf16-wrapper",
    fault="bf16 with grad_accum_dtype or a pipeline gets the fp16 wrapper, which sums in bf16 and partitions nothing",
    affected=">=0.17.6,<0.18.5",
    install=_install,
    silent=True,
    changes_numbers="bf16 with grad_accum_dtype really sums in fp32; its checkpoints hold BF16_Optimizer's state",
    # BF16_Optimizer is wrong without these patches.
    requires=(
        "engine-bf16-reduce-order",
        "engine-bf16-norm-assertion",
        "engine-bf16-repeated-gradient",
        "engine-bf16-edited-gradient",
        "engine-cpu-expert-norm",
        "engine-backward-prologue",
        "pipeline-bf16-clip",
    ),
    configs=({"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)},),
    probe=_probe,
    handlers=(
        Handler(seams.BF16_STEP, _report),
        Handler(seams.BF16_SCALE, lambda original, optimizer, value: value),
    ),
    # The wrapper that stock uses leaves its sums in `.grad`, where every clear reaches them.
    listeners=(events.stock_loses_last_pass.calls(lambda engine: True, concerns=has_bf16_optimizer),),
)
