"""Confirm that the other ranks run the same patches, before anything is sent that one without them would misread."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ..registry import activity
from .job import PerDefaultGroup, Ranks, ranks_of


class _Round:
    """What this rank has told some ranks about its patches."""

    def __init__(self, framework_name: str, statement: str, ranks: Ranks) -> None:
        from .agreement import Agreement

        self.statement, self.agreement = statement, Agreement(framework_name, statement, ranks)
        self.posted_together = self.confirmed = False


class Handshake:
    """One for each framework. `catch_up` returns when the device has finished the collectives started so far.

    Ranks post again only when their patches change, so it does not matter how many models each of them builds.
    """

    def __init__(
        self, framework_name: str, catch_up: Callable[[], object] = lambda: None, about: Sequence[str] = ()
    ) -> None:
        self._name, self._catch_up = framework_name, catch_up
        self._about = about  # the patches to compare; by default all
        self._rounds: PerDefaultGroup[dict[Ranks, _Round]] = PerDefaultGroup(dict)

    def post(self, group: Any, *, together: bool = False) -> None:
        """Never waits. `together` says that all ranks of the group have just met, so that none can be slow to post."""
        ranks = ranks_of(group)
        if len(ranks) > 1:
            self._round(ranks).posted_together |= together

    def confirm(self, group: Any, met: Sequence[int] = ()) -> None:
        """Raise `PeerError` unless all ranks of the group have this one's patches.

        A silent rank may only be slow, and gets the group's own timeout. The limit is short for those in `met`: ranks
        with which this one has, since its `post`, started a collective that none can leave before all have entered.
        """
        ranks = ranks_of(group)
        if len(ranks) == 1:
            return
        earlier, current = self._rounds().get(ranks), self._round(ranks)
        if current.confirmed or self._is_implied(ranks, current.statement):
            return
        met = ranks if current.posted_together else [rank for rank in met if rank in ranks]
        if met and current is earlier:
            self._catch_up()
            current.agreement.require(met)
        current.agreement.wait("confirm its patches", group).check()
        current.confirmed = True

    def _round(self, ranks: Ranks) -> _Round:
        applied = sorted(
            each for each in activity.applied(self._name).items() if not self._about or each[0] in self._about
        )
        statement = " ".join(f"{patch_id}/{protocol}" if protocol else patch_id for patch_id, protocol in applied)
        rounds = self._rounds()
        if ranks not in rounds or rounds[ranks].statement != statement:
            rounds[ranks] = _Round(self._name, statement, ranks)
        return rounds[ranks]

    def _is_implied(self, ranks: Ranks, statement: str) -> bool:
        rounds = self._rounds().items()
        return any(each.confirmed and each.statement == statement and {*ranks} <= {*of} for of, each in rounds)
