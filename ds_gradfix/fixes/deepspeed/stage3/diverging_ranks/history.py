"""What ranks must have done alike since the last step, and that no round can see as it happens."""

from __future__ import annotations

import zlib
from typing import Any, Mapping, Sequence

from .....errors import PeerError
from ...zero.names import listed
from .intents import by_rank

_MOST_PLACES = 50
MODEL_COLLECTIVE_ADVICE = (
    "A collective inside the model must be called by all its ranks, in the same module and pass. Run that module on "
    "every rank, on a dummy input if need be, or move the collective out of it."
)


class SumHistory:
    """One optimizer's reductions. Each rank holds a shard of the sum, so all must clear it after the same reduction."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.reductions = self.cleared_after = 0
        self.has_served_since_pass = False

    def note_clear(self) -> None:
        self.cleared_after = self.reductions


def compare_clears(cleared_after: Sequence[int]) -> None:
    if len(set(cleared_after)) > 1:
        late, early = (cleared_after.index(pick(cleared_after)) for pick in (max, min))
        raise PeerError(
            f"rank {late} has dropped gradients that rank {early} has kept. With ZeRO-3 each rank holds a part of the "
            "sum over all ranks, so all must call zero_grad together. To skip a batch on one rank, leave out its "
            "backward pass."
        )


class SubgroupCalls:
    """The model's collectives on groups of some ranks. Waiting for these could hang a job, so they are only noted."""

    def __init__(self) -> None:
        self._digests: dict[str, int] = {}
        self._places: dict[str, dict[str, None]] = {}

    def note(self, members: Sequence[int], place: str) -> None:
        group = " ".join(map(str, members))
        self._digests[group] = zlib.crc32(place.encode(), self._digests.get(group, 0))
        if len(places := self._places.setdefault(group, {})) < _MOST_PLACES:
            places[place] = None

    def take(self) -> dict[str, Any]:
        notes = {group: (digest, list(self._places[group])) for group, digest in self._digests.items()}
        self._digests, self._places = {}, {}
        return notes


def compare_subgroup_calls(notes: Sequence[Mapping[str, Any]]) -> None:
    for group in sorted({group for each in notes for group in each}):
        calls = {rank: notes[rank].get(group, (0, [])) for rank in map(int, group.split())}
        if len({digest for digest, _ in calls.values()}) > 1:
            common = set.intersection(*(set(places) for _, places in calls.values()))
            said = {rank: [place for place in places if place not in common] for rank, (_, places) in calls.items()}
            words = by_rank({rank: f"called {listed(own) or 'only what all did'}" for rank, own in said.items()})
            raise PeerError(
                f"collectives of the model have paired with the wrong ones since the last step, on a group of "
                f"{len(calls)} ranks: {words}. {MODEL_COLLECTIVE_ADVICE}"
            )
