"""The one list of known faults that no patch mends. `doctor` and the docs read it."""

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


UNPATCHED = (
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
        "ZeRO-3 gets wrong gradients, and a pipeline with tied layers crashes, as seen on the emulated device",
        "use NCCL",
        affected=">=0.20.4",
        configs=({"zero_stage": (3,)},),
        only_if="the job has GPUs, and gloo in place of NCCL",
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
        MEGATRON,
        "copies of a HuggingFaceModule on tensor-parallel ranks drift apart",
        "use megatron-core 0.13",
        affected="==0.12.*",
        configs=({"tensor_parallel": (True,)},),
        only_if="the model holds one whose GPU kernels are not deterministic",
    ),
)
