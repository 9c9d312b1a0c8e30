"""What a rank can wait for, and what all ranks do next when they wait for different things."""

from __future__ import annotations

import enum
from typing import Any, Mapping, NamedTuple, Sequence

from ...zero.names import listed


class Kind(enum.IntEnum):
    FORWARD_GATHER = enum.auto()
    DIRECT_GATHER = enum.auto()
    BACKWARD_GATHER = enum.auto()
    REDUCE = enum.auto()
    END_OF_PASS = enum.auto()
    CLEAR = enum.auto()
    STEP = enum.auto()
    MODEL_COLLECTIVE = enum.auto()
    SCRIPT_COLLECTIVE = enum.auto()
    EXIT = enum.auto()


GATHERS = (Kind.FORWARD_GATHER, Kind.DIRECT_GATHER, Kind.BACKWARD_GATHER)
_WORDS = {
    **dict.fromkeys(GATHERS, "gathers {names}"),
    Kind.REDUCE: "reduces the gradients of {names}",
    Kind.END_OF_PASS: "has ended a backward pass",
    Kind.CLEAR: "drops its gradients",
    Kind.STEP: "takes a step with optimizer {optimizer}",
    Kind.MODEL_COLLECTIVE: "calls {detail}",
    Kind.SCRIPT_COLLECTIVE: "calls {detail} {names}",
    Kind.EXIT: "has finished",
}


class Intent(NamedTuple):
    """Plain data, which crosses as JSON. If all ranks have the same, DeepSpeed's own code can run."""

    kind: int
    ids: Sequence[int] = ()  # of parameters
    optimizer: int = 0
    detail: str = ""  # how a bucket is sent, or which collective is called where
    notes: Any = None  # at a step: what to compare before it

    def in_words(self, names: Mapping[int, str]) -> str:
        named = listed([names.get(number, f"parameter {number}") for number in self.ids])
        return _WORDS[Kind(self.kind)].format(names=named, optimizer=self.optimizer, detail=self.detail).strip()


class Ruling(NamedTuple):
    """Every rank takes part in `service`, if there is one. Then the ranks in `done` stop waiting."""

    service: Intent | None
    done: Sequence[int] = ()


def decide(everyone: Sequence[Intent]) -> Ruling | None:
    """What to do next, which comes out the same on every rank. None if no rank can go on."""

    def ranks_at(*kinds: Kind) -> list[int]:
        return [rank for rank, intent in enumerate(everyone) if intent.kind in kinds]

    if gathering := ranks_at(*GATHERS):
        return Ruling(min((everyone[rank] for rank in gathering), key=_progress))
    if reducing := ranks_at(Kind.REDUCE):
        first = everyone[reducing[0]]._replace(ids=())
        together = [rank for rank in reducing if everyone[rank]._replace(ids=()) == first]
        union = sorted({number for rank in together for number in everyone[rank].ids})
        return Ruling(first._replace(ids=union), together)
    if ranks_at(Kind.MODEL_COLLECTIVE):  # a rank that has got past it would pair it with a later one
        return None
    if behind := ranks_at(Kind.END_OF_PASS) or ranks_at(Kind.CLEAR):
        return Ruling(None, behind)
    if all(intent.kind == Kind.STEP and intent.optimizer == everyone[0].optimizer for intent in everyone):
        return Ruling(None, range(len(everyone)))
    return None


def _progress(gather: Intent) -> tuple[int, int]:
    """The rank that seems furthest behind is served first, so that the ranks fall into step again."""
    return gather.kind, -max(gather.ids) if gather.kind == Kind.BACKWARD_GATHER else min(gather.ids)


def by_rank(texts: Mapping[int, str]) -> str:
    """One clause for each text, with the ranks that have it."""
    ranks: dict[str, list[str]] = {}
    for rank, text in texts.items():
        ranks.setdefault(text, []).append(str(rank))
    return "; ".join(f"{'each of ranks' if some[1:] else 'rank'} {listed(some)} {text}" for text, some in ranks.items())
