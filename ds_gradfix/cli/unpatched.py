"""Known faults that no patch mends, as in docs/limits.md. `doctor` warns of those that a job's settings expose."""

from __future__ import annotations

from typing import NamedTuple

from ..activation.facts import Configs
from ..fixes import DEEPSPEED, MEGATRON
from ..registry import Framework


class Unpatched(NamedTuple):
    framework: Framework
    fault: str  # what goes wrong, in one short line
    way_out: str  # what the user can do, in one short line
    affected: str = ""  # this and the rest mean what they do in `Patch`
    configs: Configs = ({},)
    only_if: str = ""
    silent: bool = True


UNPATCHED = (
    Unpatched(
        DEEPSPEED,
        "TiledFusedLogitsLoss gives its own weights a gradient that ignores accumulation and the loss scale",
        "take one micro-batch a step, without a loss scale",
        affected=">=0.17.4",
        configs=({"accumulation": (True,)}, {"precision": ("fp16",)}),
        only_if="the model computes its loss with that class",
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-2 ranks that use different parameters can hang in a pass that their engine does not notice",
        "call engine.backward(loss)",
        affected="<0.18.3",
        configs=({"zero_stage": (2,)},),
        only_if="the script calls loss.backward(), and the parameters in use depend on the data",
        silent=False,
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-3 averages over sequence-parallel ranks where it should add, which shrinks every gradient",
        "multiply the loss by the number of those ranks",
        affected="<0.20.2",
        configs=({"zero_stage": (3,)},),
        only_if="the job uses Ulysses outside Hugging Face's Trainer, which makes up for it",
    ),
    Unpatched(
        MEGATRON,
        "under context parallelism, each rank divides a masked loss by its own count of tokens",
        "set --calculate-per-token-loss",
        affected=">=0.13",
        configs=({"context_parallel": (True,), "per_token_loss": (False,)},),
        only_if="the loss mask is uneven, as in fine-tuning",
    ),
    Unpatched(
        MEGATRON,
        "under context parallelism, multi-token prediction weighs each rank's tokens by that rank's counts",
        "use megatron-core 0.21",
        affected=">=0.14,<0.21",
        configs=({"context_parallel": (True,), "multi_token": (True,)},),
        only_if="the sequences are short, or the loss mask is uneven",
    ),
    Unpatched(
        MEGATRON,
        "with a per-token loss, pretrain_gpt.py multiplies the loss by the context-parallel size",
        "remove that factor from its loss_func",
        affected="<0.12",
        configs=({"context_parallel": (True,), "per_token_loss": (True,)},),
        only_if="the script has Megatron-LM's loss_func",
    ),
    Unpatched(
        MEGATRON,
        "the load-balancing loss counts the experts that were chosen, and not those with the top scores",
        "use megatron-core 0.13",
        affected="<0.13",
        configs=({"router_loss": (True,)},),
        only_if="routing is limited to groups, or uses an expert bias",
    ),
    Unpatched(
        MEGATRON,
        "copies of a HuggingFaceModule on tensor-parallel ranks drift apart",
        "use megatron-core 0.13",
        affected="==0.12.*",
        configs=({"tensor_parallel": (True,)},),
        only_if="the model holds one whose kernels are not deterministic",
    ),
    Unpatched(
        MEGATRON,
        "with a per-token loss and the alltoall_seq dispatcher, the routers' losses are too small",
        "use the alltoall dispatcher",
        affected="==0.12.*",
        configs=({"per_token_loss": (True,), "router_loss": (True,), "tensor_parallel": (True,)},),
        only_if="the token dispatcher is alltoall_seq",
    ),
)
