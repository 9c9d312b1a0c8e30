"""The likely cause of a wrong gradient, from its shape."""

from __future__ import annotations

import math

from ..audit.findings import listed
from ..report import is_a_factor
from .evidence import Rules

UNSKIPPED = "the gradients overflowed, and the step was taken all the same"
SKIPPED_FOR_DROPPED = "the step was skipped for the overflow of a batch that the script had cleared"
THAWED = "it was frozen when the optimizer was built, so the optimizer does not hold it"
IN_CHECKPOINT = "it runs in a reentrant checkpoint whose inputs need no gradient"
EDITED = "its .grad was changed between backward and the step, by the script or a callback; that may be on purpose"
MISWEIGHTED = "DeepSpeed's hooks on the model's outputs divided some parts of the loss more often than others"
UNEVEN = "the ranks have different gradients for it: a reduction was skipped"
COPIES_UNSUMMED = "its gradient is not summed over the tensor-parallel ranks, each of which computes a part"
CLIPPING = "gradients are clipped by a norm that is not theirs"


def past_autograd(names: list[str]) -> str:
    return (
        f"something writes the gradient of {listed(names)} past autograd. For a check, turn off what computes "
        "weight gradients apart, such as a zero-bubble schedule (Megatron-DeepSpeed's --enable-zbh1-pipeline)"
    )


def too_wide(tolerance: float, factor_tolerance: float) -> str:
    return (
        f"so many sums in so coarse a dtype could be off by {tolerance:.0%} in a parameter. No factor of over "
        f"{factor_tolerance:.1%} is common to all. For a full check, sum and reduce the gradients in fp32"
    )


def of_shape(ratio: float, error: float, rules: Rules, replicas: float, clipped: bool) -> str:
    if math.isinf(error):
        return "the gradient was finite when autograd produced it, and is not when the optimizer gets it"
    if math.isinf(ratio):
        return "it got a gradient that this step did not produce: one of an earlier step, or one that was cleared"
    if not is_a_factor(ratio, error):
        return "a micro-batch or a rank's share was lost, counted twice, or left over from before"
    if abs(ratio) < 1e-12:
        return "the gradient never reached the optimizer"
    suspects = {
        "the accumulation steps": rules.accumulation,
        "the number of data-parallel ranks": replicas,
        "the loss scale": rules.loss_scale,
    }
    for factor, fault in ((ratio, "is not divided by {}"), (1 / ratio, "is divided by {} once too often")):
        if names := [name for name, value in suspects.items() if value != 1 and abs(factor / value - 1) < 0.02]:
            return "the gradient " + fault.format(" or ".join(names))
    if 0 < ratio < 1 / 100 and abs(math.remainder(math.log2(ratio), 1)) < 0.03:
        return "the gradient is divided by a loss scale that its loss was not multiplied by"
    return CLIPPING if clipped else "the gradient is multiplied by a wrong factor"
