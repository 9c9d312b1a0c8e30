"""One rank's records of a step: what autograd produced, and what the optimizer consumed. Knows no framework."""

from __future__ import annotations

import collections
from typing import Sequence

import torch

from ...views.layout import Holding, Layout
from .consumed import Consumed
from .doubts import Doubts
from .produced import Produced
from .relay import Relay
from .samples import Samples

MOST_LOSS_WEIGHTS = 64


class Ledger:
    """Everything here stays on the device, and nothing waits for it."""

    def __init__(self, layout: Layout, stages: int) -> None:
        self.layout, self.samples, self.doubts = layout, Samples(layout), Doubts()
        self.produced = Produced(self.samples, self.doubts)
        self.consumed = Consumed(self.samples)
        self.relay = Relay(stages, layout.device) if stages > 1 else None
        self.loss_weights: collections.deque[tuple[torch.Tensor, float]] = collections.deque(maxlen=MOST_LOSS_WEIGHTS)
        self.frozen_at_start = [not each.requires_grad for each in self.samples.parameters]
        self.dtypes = set(layout.dtypes)
        self.edited = torch.zeros(len(layout.parameters), dtype=torch.bool, device=layout.device)  # by the script
        self.audit_is_clear = False  # the audit has ended on this rank, and found nothing
        self._masters: Sequence[Holding] | None = None

    def masters(self) -> Sequence[Holding]:
        """Found once a step."""
        if self._masters is None:
            self._masters = self.layout.masters()
        return self._masters

    def note_loss(self, received: torch.Tensor, wanted: float, dtype: torch.dtype) -> None:
        """A micro-batch's loss `received` this gradient, loss scale included, where PyTorch gives it `wanted`."""
        self.loss_weights.append((received, wanted))
        self.dtypes.add(dtype)  # in which the weight was rounded

    def turn_page(self) -> None:
        self._masters = None
        self.doubts.clear()
        self.edited.zero_()
        self.loss_weights.clear()
        self.produced.reset()
        self.consumed.reset()
        if self.relay is not None:
            self.relay.reset()
