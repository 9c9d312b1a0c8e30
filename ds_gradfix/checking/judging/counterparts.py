"""Tell a parameter's tensor-parallel copies from its shards, and say what gradient each copy should get.

The framework goes by attributes on the parameter, and a missing one is a fault to find. So there the values decide.
"""

from __future__ import annotations

import collections

import torch

from ...views.layout import Split
from ..ledger.produced import SUM
from ..ledger.samples import HOST, indices
from .catalogue import Catalogue, flags, numbers
from .evidence import Evidence, Weights

_DRIFT_AT_MOST = 0.1  # weights that differ by more are shards, and not copies that have drifted
_NOISE_AT_MOST = 0.01  # gradients that differ by more are parts of a sum, and not the whole computed twice


class Counterparts:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, entries = catalogue, catalogue.entries
        families = [(entry.identity.family, entry.identity.numel) for entry in entries]
        sizes, leaders = collections.Counter(families), {family: n for n, family in enumerate(families)}
        self._leaders = indices([leaders[family] for family in families], HOST)
        starts = indices(catalogue.starts[:-1], HOST)
        moves = (starts[self._leaders] - starts)[catalogue.owners]
        self._leader_slots = torch.arange(len(moves), device=HOST) + moves
        self._sizes = numbers(sizes[family] for family in families)
        self._declared = {split: flags(entry.split is split for entry in entries) for split in Split}
        self.are_copies = (self._sizes > 1) & ~self._declared[Split.SHARDS]

    @property
    def copies(self) -> torch.Tensor:
        """For each entry, the number of entries that are the same parameter."""
        return self._sizes.where(self.are_copies, torch.ones_like(self._sizes))

    def learn_from(self, weights: Weights, used: torch.Tensor | None = None) -> None:
        """Shards that start as zeros give themselves away by the gradients that are `used` for them."""
        if self.are_copies.any():
            differ = self._differ(weights.masters.high, _DRIFT_AT_MOST)
            if used is not None:
                are_zero = self._in_family(self._catalogue.norm(weights.masters.high)) == 0
                differ |= are_zero & self._differ(used, _NOISE_AT_MOST)
            self.are_copies &= ~(differ & self._declared[Split.UNDECLARED])

    def wanted(self, evidence: Evidence) -> torch.Tensor:
        """The page of produced gradients, with the parts added that belong together."""
        if not self.are_copies.any():
            return evidence.page
        are_parts = self._differ(evidence.page[SUM], max(_NOISE_AT_MOST, 8 * evidence.roundoff))
        summed = self._declared[Split.SUMMED] | self._declared[Split.UNDECLARED] & are_parts
        averaged, owners = self._declared[Split.AVERAGED], self._catalogue.owners
        sums = torch.stack([self._sum(row) for row in evidence.page])
        page = sums.where((self.are_copies & summed)[owners], evidence.page)
        return (sums / self._sizes[owners]).where((self.are_copies & averaged)[owners], page)

    def deviation(self, row: torch.Tensor) -> torch.Tensor:
        """For each entry, how far it is from the mean of its copies."""
        return self._from_mean(row) * self.are_copies if self.are_copies.any() else torch.zeros_like(self._sizes)

    def _sum(self, row: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(row).index_add_(0, self._leader_slots, row)[self._leader_slots]

    def _in_family(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).index_add_(0, self._leaders, values)[self._leaders]

    def _from_mean(self, row: torch.Tensor) -> torch.Tensor:
        return self._catalogue.norm(row - self._sum(row) / self._sizes[self._catalogue.owners])

    def _differ(self, row: torch.Tensor, share: float) -> torch.Tensor:
        return self._in_family(self._from_mean(row)) > share * self._in_family(self._catalogue.norm(row))
