"""Confirm, once for each process group, that all its ranks have a patch."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ...boundary.agreement import Agreement
from ...boundary.job import PerDefaultGroup
from ._targets import is_capturing


class Peers:
    def __init__(self, patch_id: str, protocol: int) -> None:
        self._patch_id, self._statement = patch_id, f"protocol {protocol}"
        self._posted: PerDefaultGroup[dict[tuple[int, ...], Agreement]] = PerDefaultGroup(dict)
        self._confirmed: PerDefaultGroup[set[tuple[int, ...]]] = PerDefaultGroup(set)

    def post(self, group: Any) -> None:
        ranks = ranks_of(group)
        if len(ranks) > 1 and ranks not in self._posted():
            self._posted()[ranks] = Agreement(self._patch_id, self._statement, ranks)

    def confirm(self, group: Any) -> None:
        """Call it once this rank has waited for something that every peer sends only after its `post`."""
        ranks = ranks_of(group)
        if len(ranks) == 1 or ranks in self._confirmed():
            return
        if ranks not in self._posted():  # then nothing shows that a silent peer is more than slow
            self.post(group)
            self._posted()[ranks].wait("reach this point of its first step", group)
        elif torch.cuda.is_initialized() and not is_capturing():
            torch.cuda.current_stream().synchronize()  # so far only the GPU has waited
        self._posted()[ranks].check()
        self._confirmed().add(ranks)


def ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(sorted(dist.get_process_group_ranks(group)))
