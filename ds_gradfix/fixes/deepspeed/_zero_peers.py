"""Check that the data-parallel peers of a ZeRO-1/2 rank have a patch that changes what it sends."""

from __future__ import annotations

from typing import Any, Callable

from deepspeed.accelerator import get_accelerator

from ...peers.agreement import Agreement
from ...peers.job import PerDefaultGroup
from ._zero import ranks_in


class Peers:
    def __init__(self, patch_id: str, protocol: str) -> None:
        self._patch_id, self._protocol = patch_id, protocol
        self._confirmed: PerDefaultGroup[set[tuple[int, ...]]] = PerDefaultGroup(set)

    def confirm_at_start(self, broadcast_model: Callable[[Any], Any], engine: Any) -> Any:
        """The broadcast of the weights brings the ranks together, so the check after it can have a short limit."""
        ranks = ranks_in(engine.seq_data_parallel_group) if engine.zero_optimization_stage() in (1, 2) else ()
        if len(ranks) < 2 or next(engine.module.parameters(), None) is None:
            return broadcast_model(engine)
        agreement = Agreement(self._patch_id, self._protocol, ranks)
        result = broadcast_model(engine)
        get_accelerator().synchronize()
        agreement.check()
        self._confirmed().add(ranks)
        return result

    def confirm(self, group: Any) -> None:
        """For a patch that was turned on after `initialize`, or an optimizer without an engine."""
        ranks = ranks_in(group)
        if len(ranks) > 1 and ranks not in self._confirmed():
            Agreement(self._patch_id, self._protocol, ranks).wait("start a backward pass", group).check()
            self._confirmed().add(ranks)
