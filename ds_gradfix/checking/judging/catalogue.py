"""All parameters of the job, each listed once however many ranks hold it."""

from __future__ import annotations

import collections
import itertools
from typing import Iterable, NamedTuple

import torch

from ...views.layout import Identity, Split
from ..checkers import Checkers
from ..ledger import Ledger
from ..ledger.samples import HOST, indices, owners_of, stride_for


class Listing(NamedTuple):
    identity: Identity
    name: str
    stage: int | None
    samples: int  # before any are left out
    split: Split
    tied: bool
    dtype: torch.dtype
    frozen_at_start: bool


def flags(values: Iterable[bool]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.bool, device=HOST)


def numbers(values: Iterable[float]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.float64, device=HOST)


def _in_kinds(listings: Iterable[Listing]) -> list[list[Listing]]:
    """Experts apart from the rest, which more ranks have in common."""
    kinds = collections.defaultdict(list)
    for each in listings:
        kinds[len(each.identity.family)].append(each)
    return list(kinds.values())


class Catalogue:
    """A row of the job has one value for each sample of each entry. A rank's own rows fill a part of it."""

    def __init__(self, ledger: Ledger, checkers: Checkers) -> None:
        samples, device = ledger.samples, ledger.layout.device
        own = [
            Listing(p.identity, p.name, p.stage, count, p.split, p.tied, p.parameter.dtype, frozen)
            for p, count, frozen in zip(ledger.layout.parameters, samples.full_counts, ledger.frozen_at_start)
        ]
        self.holders: collections.Counter[Identity] = collections.Counter()
        by_identity: dict[Identity, Listing] = {}
        for listings, holders, _ in checkers.pool(_in_kinds(own)):
            for entry in listings:
                self.holders[entry.identity] += holders
                by_identity.setdefault(entry.identity, entry)
        self.entries = sorted(by_identity.values(), key=lambda entry: entry.stage or 0)
        stride = stride_for(entry.samples for entry in self.entries)  # a multiple of every rank's own
        counts = [len(range(0, entry.samples, stride)) for entry in self.entries]
        self.starts = list(itertools.accumulate([0, *counts]))
        self.owners = owners_of(counts)
        number_of = {entry.identity: number for number, entry in enumerate(self.entries)}
        own_numbers = [number_of[entry.identity] for entry in own]
        picks = (range(*span, stride // samples.stride) for span in zip(samples.starts, samples.starts[1:]))
        slots = (range(self.starts[number], self.starts[number + 1]) for number in own_numbers)
        self._own_numbers = indices(own_numbers, device)
        self._own_picks = indices(list(itertools.chain.from_iterable(picks)), device)
        self._own_slots = indices(list(itertools.chain.from_iterable(slots)), device)

    def rows_to_add(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_zeros(len(rows), self.starts[-1]).index_add_(1, self._own_slots, rows[:, self._own_picks])

    def rows_to_compare(self, rows: torch.Tensor, absent: float) -> torch.Tensor:
        everyones = rows.new_full((len(rows), self.starts[-1]), absent)
        return everyones.index_copy_(1, self._own_slots, rows[:, self._own_picks])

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
