"""Compare the replicas' weights with each other, and with their master copies."""

from __future__ import annotations

from typing import Iterator

import torch

from ..report import WEIGHTS, Mismatch
from .catalogue import Catalogue, flags, numbers
from .counterparts import Counterparts
from .evidence import Weights
from .gradients import LEAST_TOLERANCE

REPLICAS_DIFFER = "the replicas of this weight have drifted apart"
TIED_DIFFER = "the stages' copies of this tied weight have drifted apart"
COPIES_DIFFER = "the tensor-parallel copies of this weight have drifted apart"
STALE_BEFORE = "the optimizer's master copy is stale, so the step undoes a change that was made to the model's weights"
STALE_AFTER = "the model's weights are not those of the optimizer's master copy"
_REORDERED_TOLERANCE = 1e-3


class WeightJudge:
    def __init__(self, catalogue: Catalogue, counterparts: Counterparts) -> None:
        self._catalogue, self._counterparts = catalogue, counterparts
        formats = [torch.finfo(entry.dtype) for entry in catalogue.entries]
        self._precision = numbers(each.eps for each in formats)[catalogue.owners]
        self._tiny = numbers(each.tiny for each in formats)[catalogue.owners]
        self._tied = flags(entry.tied for entry in catalogue.entries)

    def _are_roundings(self, gaps: torch.Tensor, values: torch.Tensor, changed: torch.Tensor) -> bool:
        """As noise leaves them that was added and taken off again, also in a tensor far smaller than the noise."""
        slots = changed[self._catalogue.owners]
        if not slots.any():
            return False
        gaps, values, precision = gaps[slots], values[slots].abs(), self._precision[slots].max()
        return bool(gaps.max() <= 4 * precision * values.max() and gaps.norm() <= 2 * precision * values.norm())

    def findings(self, weights: Weights, step: int, share: float, after_update: bool) -> Iterator[Mismatch]:
        """`share` is the tolerance of the gradients."""
        catalogue, (model, masters) = self._catalogue, weights
        are_identical = all(torch.equal(masters.high, row) for row in (masters.low, model.high, model.low))
        if are_identical and not self._counterparts.are_copies.any():
            return
        both = model.held & masters.held
        gaps = torch.maximum((model.high - masters.high).abs(), (model.low - masters.low).abs()) * both
        stale = catalogue.norm(gaps * (gaps > self._precision * (masters.high.abs() + self._tiny)))
        size = catalogue.norm(masters.high)
        if not after_update and self._are_roundings(gaps, masters.high, stale > 0):
            stale.zero_()
        # Tied and tensor-parallel copies get sums that were added in different orders.
        loose = max(_REORDERED_TOLERANCE, share) * size
        spread, deviation = catalogue.norm(masters.high - masters.low), self._counterparts.deviation(masters.high)
        has_drifted, copies_differ = spread > loose.where(self._tied, LEAST_TOLERANCE * size), deviation > loose
        is_stale = stale > loose * self._tied
        wrong = (has_drifted | copies_differ | is_stale).nonzero().flatten().tolist()
        if not wrong:
            return
        ratio = catalogue.total(model.high * masters.high * both) / catalogue.total(masters.high.square() * both)
        error = torch.stack([stale, spread, deviation]).amax(0) / size
        replicas_differ = has_drifted | (catalogue.norm(model.high - model.low) > 0)
        for number in wrong:
            entry = catalogue.entries[number]
            if replicas_differ[number]:
                cause = TIED_DIFFER if entry.tied else REPLICAS_DIFFER
            else:
                cause = COPIES_DIFFER if copies_differ[number] else STALE_AFTER if after_update else STALE_BEFORE
            measures = float(ratio[number].nan_to_num(1.0)), float(error[number])
            yield Mismatch(entry.name, step, *measures, cause, entry.stage, WEIGHTS)
