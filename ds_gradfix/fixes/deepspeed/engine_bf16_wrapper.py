"""Give bf16 jobs the optimizer wrapper that DeepSpeed's own check chooses for them."""

from __future__ import annotations

from ...registry import Edits, NotNeeded, Patch

# The base class reads these from 0.18.3 on, but BF16_Optimizer does not have them.
_NO_LOSS_SCALER = {"custom_loss_scaler": False, "torch_autocast_gradscaler": None}


def install(edits: Edits) -> None:
    from deepspeed.runtime import engine
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    from ...registry.shape import expect

    if getattr(engine, "DDP_BFLOAT16", None) != engine.BFLOAT16:
        raise NotNeeded("DDP_BFLOAT16 and BFLOAT16 differ")
    expect(engine.DeepSpeedEngine, "_do_optimizer_sanity_check", uses=["DDP_BFLOAT16", "BFLOAT16"])
    expect(engine.DeepSpeedEngine, "_configure_optimizer", uses=["DDP_BFLOAT16", "_configure_bf16_optimizer"])
    edits.set(engine, "DDP_BFLOAT16", "ddp_bf16")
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
    requires=("engine-bf16-reduce-order", "engine-backward-prologue"),  # BF16_Optimizer is wrong without them
    configs=({"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)},),
)
