"""Known faults that no patch mends, as in docs/limits.md. `doctor` warns of those that a job's settings expose."""

from __future__ import annotations

from typing import NamedTuple

from ..activation.facts import Configs
from ..fixes import DEEPSPEED
from ..registry import Framework


class Unpatched(NamedTuple):
    framework: Framework
    fault: str  # what goes wrong, in one short line
    way_out: str  # what the user can do, in one short line
    affected: str = ""  # this and the rest mean what they do in `Patch`
    configs: Configs = ({},)
    only_if: str = ""
    silent: bool = True


_ZERO = {"zero_stage": (1, 2, 3)}
_BF16_OPTIMIZER = {"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)}

UNPATCHED = (
    Unpatched(
        DEEPSPEED,
        "setting p.grad to None does not reach ZeRO's sums",
        "call engine.zero_grad()",
        configs=(_ZERO,),
        only_if="the script drops a batch with `if p.grad is not None: p.grad = None`",
    ),
    Unpatched(
        DEEPSPEED,
        "after set_gradient_accumulation_boundary(False), zero_grad() does not reach ZeRO's sums",
        "freeze the model during the pass that you want to drop",
        configs=(_ZERO,),
        only_if="the script sets the boundary itself, and drops a pass, such as another engine's",
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-1 with grad_accum_dtype miscounts two backward calls that have no forward call between them",
        "add the losses, and call backward once",
        affected=">=0.19.8",
        configs=({"zero_stage": (1,), "fp32_sums": (True,)},),
        only_if="the script calls backward twice for one forward call",
    ),
    Unpatched(
        DEEPSPEED,
        "with bf16's immediate_grad_update, a parameter that two reentrant checkpoints use gets too large a gradient",
        "set bf16.immediate_grad_update to false, or checkpoint with use_reentrant=False",
        configs=(_BF16_OPTIMIZER,),
        only_if="immediate_grad_update is on, the default from 0.16.5 to 0.17.0, and checkpoints share a weight",
    ),
    Unpatched(
        DEEPSPEED,
        "ZeRO-2 ranks that use different parameters can hang in a pass that their engine does not notice",
        "freeze the model during that pass",
        configs=({"zero_stage": (2,)},),
        only_if="another engine's backward pass runs through the model, and the parameters in use depend on the data",
        silent=False,
    ),
    Unpatched(
        DEEPSPEED,
        "zero_grad() on the optimizer that was passed to initialize misses gradients that are still in .grad",
        "call engine.zero_grad()",
        only_if="the script drops a batch through its own optimizer object",
    ),
    Unpatched(
        DEEPSPEED,
        "with grad_accum_dtype, zero_grad() can miss a pass that the engine did not finish",
        "freeze the model during another engine's pass",
        configs=({"zero_stage": (1,), "fp32_sums": (True,)}, _BF16_OPTIMIZER),
        only_if="a backward pass raises, or another engine's runs through the model",
    ),
)
