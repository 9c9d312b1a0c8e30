"""All parameters of the job, each listed once however many ranks hold it."""

from __future__ import annotations

import collections
import itertools
from typing import Iterable, NamedTuple

import torch

from ...views.layout import Identity, Split
from ..checkers import Checkers
from ..ledger import Ledger
from ..ledger.samples import indices

HOST = torch.device("cpu")


class Listing(NamedTuple):
    identity: Identity
    name: str
    stage: int | None
    samples: int
    split: Split
    tied: bool
    dtype: torch.dtype
    frozen_at_start: bool


def flags(values: Iterable[bool]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.bool, device=HOST)


def numbers(values: Iterable[float]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.float64, device=HOST)


class Catalogue:
    """A row of the job has one value for each sample of each entry. A rank's own rows fill a part of it."""

    def __init__(self, ledger: Ledger, checkers: Checkers) -> None:
        own = [
            Listing(p.identity, p.name, p.stage, count, p.split, p.tied, p.parameter.dtype, frozen)
            for p, count, frozen in zip(ledger.layout.parameters, ledger.samples.counts, ledger.frozen_at_start)
        ]
        everyones = sorted(itertools.chain(*checkers.gather(own)), key=lambda entry: entry.stage or 0)
        self.holders = collections.Counter(entry.identity for entry in everyones)
        by_identity: dict[Identity, Listing] = {}
        for entry in everyones:
            by_identity.setdefault(entry.identity, entry)
        self.entries = list(by_identity.values())
        self.starts = list(itertools.accumulate([0, *(entry.samples for entry in self.entries)]))
        self.owners = indices([n for n, entry in enumerate(self.entries) for _ in range(entry.samples)], HOST)
        number_of = {entry.identity: number for number, entry in enumerate(self.entries)}
        own_numbers = [number_of[entry.identity] for entry in own]
        own_slots = [self.starts[number] + n for number, entry in zip(own_numbers, own) for n in range(entry.samples)]
        self._own_numbers = indices(own_numbers, ledger.layout.device)
        self._own_slots = indices(own_slots, ledger.layout.device)

    def rows_to_add(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_zeros(len(rows), self.starts[-1]).index_add_(1, self._own_slots, rows)

    def rows_to_compare(self, rows: torch.Tensor, absent: float) -> torch.Tensor:
        return rows.new_full((len(rows), self.starts[-1]), absent).index_copy_(1, self._own_slots, rows)

    def totals_to_add(self, totals: torch.Tensor) -> torch.Tensor:
        """Like `rows_to_add`, for rows that have one value for each parameter."""
        return totals.new_zeros(len(totals), len(self.entries)).index_add_(1, self._own_numbers, totals)

    def where(self, which: torch.Tensor) -> Iterable[Listing]:
        return itertools.compress(self.entries, which.tolist())

    def total(self, row: torch.Tensor) -> torch.Tensor:
        """For each entry, the sum of its samples."""
        return torch.zeros(len(self.entries), dtype=torch.float64, device=HOST).index_add_(0, self.owners, row.double())

    def norm(self, row: torch.Tensor) -> torch.Tensor:
        return self.total(row.square()).sqrt()
