"""Compare what each pipeline stage sent with what its neighbour used."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..checkers import Checkers
from ..ledger.relay import ACTIVATIONS, EARLIER, GRADIENTS, LATER, SEEN, SQUARES, VALUES, Relay
from ..ledger.samples import floats
from ..report import is_a_factor
from .evidence import roundoff_of

_LEAST_TOLERANCE = 1e-4


class Fault(NamedTuple):
    boundary: int
    of_activations: bool
    ratio: float
    error: float
    is_cut: bool = False

    @property
    def is_a_factor(self) -> bool:
        return not self.of_activations and is_a_factor(self.ratio, self.error)

    @property
    def cause(self) -> str:
        if self.is_cut:
            return f"a tensor that needs a gradient reached stage {self.boundary + 1} without its graph"
        if self.of_activations:
            return f"stage {self.boundary + 1} did not compute on the activations that stage {self.boundary} sent"
        if self.is_a_factor:
            return f"a stage used {self.ratio:.3g} times the gradient that the next stage sent"
        return f"stage {self.boundary} did not use the gradient that stage {self.boundary + 1} sent"


class Crossings(NamedTuple):
    faults: list[Fault]
    scale: float | None  # from the stages' raw gradients to PyTorch's, if the last stage knows it
    all_seen: bool


def judge(relay: Relay, checkers: Checkers) -> Crossings:
    facts = [0, relay.scale is not None, roundoff_of(relay.dtypes) * bool(relay.dtypes), bool(relay.dtypes)]
    known = floats(facts, relay.sums.device)
    if relay.scale is not None:
        known[0] = relay.scale
    sums, known, graphs = checkers.reduce([relay.sums, known, relay.graphs.to(known.device, non_blocking=True)])
    scale, knowers, roundoff, measurers = known.tolist()
    share = max(_LEAST_TOLERANCE, 4 * roundoff / max(measurers, 1))
    seen = (sums[:, ACTIVATIONS, :, SEEN, 0] > 0).all(1).tolist()
    faults = [fault for n, sides in enumerate(sums) if seen[n] and (fault := _fault(n, sides, share))]
    cuts = (graphs[:, LATER] < graphs[:, EARLIER]).any(1).tolist()
    faults = faults or [
        Fault(n, False, math.inf, math.inf, is_cut=True) for n, cut in enumerate(cuts) if cut and seen[n]
    ]
    return Crossings(faults, scale / knowers if knowers else None, all(seen))


def _fault(boundary: int, sums: torch.Tensor, share: float) -> Fault | None:
    directions = ((ACTIVATIONS, EARLIER, LATER, _LEAST_TOLERANCE), (GRADIENTS, LATER, EARLIER, share))
    for kind, sender, user, allowed in directions:
        sent, used = sums[kind, sender, VALUES], sums[kind, user, VALUES]
        size = float((sums[kind, sender, SQUARES].sum() + sent.square().sum()).sqrt())
        off = (used - sent).norm()
        if math.isfinite(size) and not off <= allowed * size:
            ratio, error = used @ sent / (sent @ sent), off / sent.norm()
            return Fault(boundary, kind == ACTIVATIONS, float(ratio), float(error.nan_to_num(math.inf, math.inf)))
    return None
