"""Whether the flux at the loss arrives at the weights, and where it goes missing."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from ...views.layout import Sharing
from ..report import LOSS
from .fluxes import Names

_WHOLE = 12  # times one call's rounding, since those of all operations add up
_NO_GRADIENT = (
    "Use the collective of torch.distributed.nn.functional, whose backward sums over the ranks, "
    "or detach its input if no gradient is meant"
)
_JOINT = (
    "Where the ranks' losses differ, a gather's backward must sum over the ranks before it slices. "
    "Under tensor parallelism, a sum in forward takes none in backward, and a copy takes one"
)


class Balance(NamedTuple):
    lost: float
    error: float  # that, as a share of the whole flux
    allowed: float
    ratio: float  # of the gradient to the slope
    is_lost_on_the_way: bool  # as measured at the calls that communicate, where there is less rounding


def margin(samples: float) -> float:
    """How far the mean square of so many random errors may lie above their usual size, as a factor on its root."""
    return 1 + 3 / math.sqrt(samples)


def balance_of(table: torch.Tensor, rounding: float, sharing: Sharing, names: Names) -> Balance:
    """`table` has a row for each pass, of `fluxes.LOST` and the rest."""
    lost, chosen, loss, own_loss, squares, doubts, joint, joint_squares = table.T
    size, doubt = float(torch.maximum(squares, loss.square()).sum().sqrt()) or math.inf, float(doubts.sum().sqrt())
    tensor_ranks = 1 if sharing.tensor_group is None else sharing.tensor_group.size()
    choices = (
        (0, chosen),  # a change that is meant may also be what makes the gradient right
        (0, loss * (1 / sharing.sequence_ranks - 1)),  # a sequence's ranks may each have the whole loss
        # Losses that differ may be averaged or added, unless they differ because a sum was dropped.
        (own_loss * (1 / tensor_ranks - 1), *([] if names.fruitless else [0])),
    )
    readings = [sum(each) for each in itertools.product(*choices)]
    least, least_joint = (min((each + shift for shift in readings), key=torch.norm) for each in (lost, joint))
    allowed = _WHOLE * rounding + 3 * doubt / size
    joint_allowed = margin(len(table)) * math.hypot(rounding * max(float(joint_squares.sum().sqrt()), size / 3), doubt)
    is_lost = bool(least_joint.norm() > joint_allowed and (lost - joint).norm() <= allowed * size)
    ratio = 1 - float(least @ loss / (loss @ loss)) if loss.any() else math.inf
    return Balance(float(least.norm()), float(least.norm()) / size, allowed, ratio, is_lost)


def place_and_cause(balance: Balance, names: Names, joint: torch.Tensor) -> tuple[str, str]:
    """Of a balance that is wrong. `joint` is from `Sums.of_joint_calls`, for all ranks."""
    defects = [(float((each[:, 0] - each[:, 1]).norm()), name, each) for name, each in zip(names.joint, joint)]
    defect, place, table = max(defects, key=lambda each: each[0], default=(0.0, LOSS, joint))
    is_to_blame = defect > balance.lost / 4
    if is_to_blame and place in names.collectives:
        return place, f"{place} carries no gradient. {_NO_GRADIENT}"
    if is_to_blame:
        received, passed, squares = table.T
        ratio, error = float(received @ passed / (received @ received)), defect / float(squares.sum().sqrt())
        how = how_far(error, ratio, defect**2, float(received @ received), len(table))
        return place, f"the backward of {place}, which communicates, {how}. {_JOINT}"
    for place in names.fruitless:
        return place, f"the forward of {place} communicates, and returns its input as it was. Does it sum a copy?"
    if suspects := sorted({*names.joint, *names.collectives}):
        return LOSS, f"look at what communicates: {', '.join(suspects)}. {_JOINT}"
    return LOSS, "has a tensor that backward needs been written through .data, or by a kernel?"


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def how_far(error: float, ratio: float, defects: float, received: float, samples: float) -> str:
    """`defects` and `received` are sums of squares. One sample cannot tell a factor from any other error."""
    is_a_factor = samples > 1 and math.isclose(defects, (1 - ratio) ** 2 * received, rel_tol=0.0005)
    return f"gives {ratio:.3g} times the right gradient" if is_a_factor else f"is off by about {percent(error)}"
