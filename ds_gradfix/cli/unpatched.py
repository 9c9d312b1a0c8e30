"""The one list of known faults that no patch mends. `doctor`, the docs and the generated jobs all read it."""

from __future__ import annotations

from typing import NamedTuple

from ..activation.facts import Configs
from ..fixes import DEEPSPEED, MEGATRON
from ..registry import Framework


class Unpatched(NamedTuple):
    framework: Framework
    fault: str  # what goes wrong, in one short line
    way_out: str  # what the user can do, in one short line
    affected: str = ""  # these four mean what they do in `Patch`
    configs: Configs = ({},)
    only_if: str = ""
    silent: bool = True
    upstream: tuple[str, ...] = ()
    name: str = ""  # if the generated jobs of the tests can meet it


UNPATCHED = (
    Unpatched(
        DEEPSPEED,
        "TiledFusedLogitsLoss gives its own weights a gradient that ignores accumulation and the loss scale",
        "pass its result to backward as it is, with one micro-batch a step and no loss scale",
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
        name="unnoticed-pass",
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
        DEEPSPEED,
        "ZeRO-1/2 ranks that use different parameters can hang, or mix up their buckets",
        "set reduce_bucket_size larger than the model",
        affected="<0.18.5",
        configs=({"zero_stage": (1, 2)},),
        only_if="one loss.backward() goes through two engines",
    ),
    Unpatched(
        DEEPSPEED,
        "without overlap_comm, ZeRO-1/2's reduction races with the model",
        "turn overlap_comm on",
        affected="<0.20.2",
        configs=({"zero_stage": (1, 2), "overlap_comm": (False,)},),
        only_if="the model computes on a second stream",
    ),
    Unpatched(
        DEEPSPEED,
        "without overlap_comm, ZeRO-3's reduction races with the model",
        "turn overlap_comm on",
        affected="<0.18.8",
        configs=({"zero_stage": (3,), "overlap_comm": (False,)},),
        only_if="the model computes on a second stream",
    ),
    Unpatched(
        DEEPSPEED,
        "AutoTP does not sum the gradient of a replicated path around the column layers",
        "train without AutoTP",
        affected=">=0.16.4",
        configs=({"autotp": (True,)},),
        only_if="engine-autotp-replicated warns of such a path",
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-3 gets wrong gradients, and a pipeline with tied layers crashes, as seen on the emulated device",
        "use NCCL",
        affected=">=0.20.4",
        configs=({"zero_stage": (3,)},),
        only_if="the job has GPUs, and gloo in place of NCCL",
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-3 ranks can hang at a leaf module",
        "keep a trainable layer before the leaf",
        configs=({"zero_stage": (3,)},),
        only_if="after the first passes, the leaf's output needs a gradient on only some ranks",
        silent=False,
        name="leaf-gradient",
    ),
    Unpatched(
        DEEPSPEED,
        "two threads fetch a ZeRO-3 leaf module at once, and an assertion fails",
        "return them on one device",
        affected="<0.18.6",
        configs=({"zero_stage": (3,)},),
        only_if="the leaf returns tensors on two devices",
        silent=False,
        upstream=("https://github.com/deepspeedai/DeepSpeed/pull/7825",),
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-3 crashes on a weight that is used outside its module",
        "call deepspeed.zero.register_external_parameter",
        configs=({"zero_stage": (3,)},),
        only_if="that first happens after the first training pass",
        silent=False,
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-3 misses a module's output tensors, and can crash in backward",
        "return the tensors themselves",
        configs=({"zero_stage": (3,)},),
        only_if="they are in an object inside a tuple or dict",
        silent=False,
    ),
    Unpatched(
        DEEPSPEED,
        "in fp32 and without ZeRO, load_checkpoint raises KeyError: 'optimizer'",
        "use ZeRO-1, or pass load_optimizer_states=False",
        affected="<0.19.3",
        configs=({"zero_stage": (0,), "precision": ("fp32",)},),
        only_if="the model has experts",
        silent=False,
        name="experts-resume",
    ),
    Unpatched(
        DEEPSPEED,
        "initialize crashes under ZeRO-1/2",
        "keep the weights contiguous",
        affected="==0.20.3",
        configs=({"zero_stage": (1, 2)},),
        only_if="the weights are channels-last",
        silent=False,
    ),
    Unpatched(
        MEGATRON,
        "under context parallelism, each rank divides a masked loss by its own count of tokens",
        "set --calculate-per-token-loss",
        affected=">=0.13",
        configs=({"context_parallel": (True,), "per_token_loss": (False,)},),
        only_if="the loss mask is uneven, as in fine-tuning",
        upstream=("https://github.com/NVIDIA/Megatron-LM/pull/7513",),
    ),
    Unpatched(
        MEGATRON,
        "under context parallelism, multi-token prediction weighs each rank's tokens by that rank's counts",
        "use megatron-core 0.21",
        affected=">=0.14,<0.21",
        configs=({"context_parallel": (True,), "multi_token": (True,)},),
        only_if="the sequences are short, or the loss mask is uneven",
        upstream=("https://github.com/NVIDIA/Megatron-LM/pull/7498",),
    ),
    Unpatched(
        MEGATRON,
        "with a per-token loss, multi-token prediction is normalised for each micro-batch, on one rank too",
        "on megatron-core 0.21, set mtp_normalize_loss_by_main_tokens",
        affected=">=0.17",
        configs=({"per_token_loss": (True,), "multi_token": (True,)},),
        only_if="the micro-batches differ in their counts of tokens",
        upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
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
        "the load-balancing loss counts the chosen experts, and not those with the top scores, on one rank too",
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
