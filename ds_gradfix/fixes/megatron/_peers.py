"""Confirm, once for each process group, that all its ranks have a patch."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from ...boundary.agreement import Agreement

# With no earlier post, nothing shows that a silent peer is more than slow.
_SECONDS_WITHOUT_EARLIER_POST = 300.0


class Peers:
    def __init__(self, patch_id: str, protocol: int) -> None:
        self._patch_id, self._statement = patch_id, f"protocol {protocol}"
        self._posted: dict[tuple[int, ...], Agreement] = {}
        self._confirmed: set[tuple[int, ...]] = set()

    def post(self, group: Any) -> None:
        ranks = _ranks_of(group)
        if len(ranks) > 1 and ranks not in self._posted:
            self._posted[ranks] = Agreement(self._patch_id, self._statement, ranks)

    def confirm(self, group: Any) -> None:
        """Call it once something has arrived that every peer sends only after its `post`."""
        ranks = _ranks_of(group)
        if len(ranks) == 1 or ranks in self._confirmed:
            return
        if ranks in self._posted:
            self._posted[ranks].check()
        else:
            self.post(group)
            self._posted[ranks].check(_SECONDS_WITHOUT_EARLIER_POST)
        self._confirmed.add(ranks)


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(sorted(dist.get_process_group_ranks(group)))
