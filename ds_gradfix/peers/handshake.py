"""Confirm that the other ranks run the same patches, before anything is sent that one without them would misread."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Tuple

from ..registry import activity

if TYPE_CHECKING:
    from ..boundary.agreement import Agreement

Ranks = Tuple[int, ...]


def ranks_of(group: Any) -> Ranks:
    """None is the default group."""
    import torch.distributed as dist

    return tuple(sorted(dist.get_process_group_ranks(group or dist.group.WORLD)))


class Handshake:
    """One for each framework. `catch_up` returns when the device has finished the collectives started so far."""

    def __init__(self, framework_name: str, catch_up: Callable[[], object] = lambda: None) -> None:
        self._name, self._catch_up = framework_name, catch_up
        self._posted: dict[Ranks, tuple[str, Agreement]] = {}
        self._confirmed: dict[Ranks, str] = {}

    def post(self, group: Any) -> None:
        """Begin a new round, without waiting. Every rank of the group must do so at the same point."""
        from ..boundary.agreement import Agreement

        ranks, statement = ranks_of(group), self._statement()
        if len(ranks) > 1:
            self._confirmed.pop(ranks, None)
            self._posted[ranks] = statement, Agreement(self._name, statement, ranks)

    def confirm(self, group: Any) -> None:
        """Raise `PeerError` unless all ranks of the group have this one's patches. Call it once the ranks have met."""
        ranks, statement = ranks_of(group), self._statement()
        if len(ranks) == 1 or any(said == statement and {*ranks} <= {*of} for of, said in self._confirmed.items()):
            return
        if self._posted.get(ranks, ("",))[0] == statement:
            self._catch_up()
            self._posted.pop(ranks)[1].check()
        else:
            self.post(group)
            self._posted.pop(ranks)[1].wait("confirm its patches", group).check()
        self._confirmed[ranks] = statement

    def _statement(self) -> str:
        applied = sorted(activity.applied(self._name).items())
        return " ".join(f"{patch_id}/{protocol}" if protocol else patch_id for patch_id, protocol in applied)
