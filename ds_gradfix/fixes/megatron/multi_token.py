"""What the patches of multi-token prediction's loss have in common."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, Callable

from ...registry import NotNeeded, Seam, Target
from ...views.megatron import is_capturing
from . import seams
from .features import expect_module

if TYPE_CHECKING:
    import torch

_SHARED_LOSS = Target("megatron.core.transformer.multi_token_prediction:process_mtp_loss")


def place_of_the_loss() -> Seam:
    return seams.MULTI_TOKEN_BLOCK if "num_tokens" in seams.MULTI_TOKEN_BLOCK.words() else seams.POSTPROCESS


def expect_loss_without(*signs_of_a_fix: str) -> None:
    expect_module("transformer.multi_token_prediction")
    place: Target = _SHARED_LOSS if _SHARED_LOSS.exists() else place_of_the_loss()
    if found := sorted(place.words().intersection(signs_of_a_fix)):
        raise NotNeeded(f"{place.name} uses {found[0]}")
    place_of_the_loss().expect(takes=["labels", "loss_mask"], uses=["roll_tensor", "num_tokens"])
    seams.ROLL.expect(starts_with=["tensor"], uses=["sum"])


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
