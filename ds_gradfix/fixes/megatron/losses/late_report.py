"""Report what only a tensor on the GPU knows, without waiting for it."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, Callable

from ....views.cuda import is_capturing

if TYPE_CHECKING:
    import torch


class LateReport:
    """Reports the flags that are true, each once it has reached the host, so that the host never waits for one."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._under_way: collections.deque[tuple[torch.Tensor, Any]] = collections.deque()

    def note(self, flag: torch.Tensor) -> None:
        import torch

        if not flag.is_cuda:
            if flag:
                self._report()
        elif not is_capturing():
            on_host, copied = flag.to("cpu", non_blocking=True), torch.cuda.Event()
            copied.record()
            self._under_way.append((on_host, copied))
            while self._under_way and self._under_way[0][1].query():
                if self._under_way.popleft()[0]:
                    self._report()
