"""One rank's records of a step: what autograd produced, and what the optimizer consumed. Knows no framework."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Sequence

import torch

from ...views.layout import Holding, Layout
from ..loss.inputs import Inputs
from .consumed import Consumed
from .doubts import Doubts
from .produced import Produced
from .relay import Relay
from .samples import Samples

if TYPE_CHECKING:
    from ..deep.trace import Trace
    from ..loss.terms import PassWeights

MOST_LOSS_WEIGHTS = 64
MOST_AUDITED = 10_000  # tensors on one rank; the audit has hooks on each of them and on each module


class Ledger:
    """Everything here stays on the device, and nothing waits for it."""

    def __init__(self, layout: Layout, stages: int, doubts: Doubts) -> None:
        self.layout, self.samples, self.doubts = layout, Samples(layout), doubts
        self.produced = Produced(self.samples, self.doubts)
        self.consumed = Consumed(self.samples)
        self.relay = Relay(stages, layout.device) if stages > 1 else None
        self.loss_weights: collections.deque[tuple[torch.Tensor, float]] = collections.deque(maxlen=MOST_LOSS_WEIGHTS)
        self.passes: list[PassWeights] = []
        self.token_factor: torch.Tensor | float = (
            1.0  # for the weights of all passes, where it is known only after them
        )
        self.repeats: list[
            int
        ] = []  # for each micro-batch: its passes, if one line ran each on a forward pass of its own
        self.inputs = Inputs(layout.device)
        self.trace: Trace | None = None  # of a deep step
        self.is_audited = len(layout.parameters) <= MOST_AUDITED
        self.frozen_at_start = [not each.requires_grad for each in self.samples.parameters]
        self.dtypes = set(layout.dtypes)
        self.edited = torch.zeros(len(layout.parameters), dtype=torch.bool, device=layout.device)  # by the script
        self.touched = torch.zeros((), dtype=torch.bool, device=layout.device)  # by the script, in any other way
        self.hold_gradients = [False] * len(layout.parameters)  # as the step begins
        self.may_stop = False  # so it matters whether the script has touched the gradients
        self.audit_is_clear = False  # the audit has ended on this rank, and found nothing
        self._masters: Sequence[Holding] | None = None

    def masters(self) -> Sequence[Holding]:
        """Found once a step."""
        if self._masters is None:
            self._masters = self.layout.masters()
        return self._masters

    def note_held_gradients(self) -> None:
        parameters = self.samples.parameters
        self.hold_gradients = [each.grad is not None or hasattr(each, "main_grad") for each in parameters]

    def note_loss(self, received: torch.Tensor, wanted: float, dtype: torch.dtype) -> None:
        """A micro-batch's loss `received` this gradient, loss scale included, where PyTorch gives it `wanted`."""
        self.loss_weights.append((received, wanted))
        self.dtypes.add(dtype)  # in which the weight was rounded

    def turn_page(self) -> None:
        self._masters = self.trace = None
        self.edited.zero_()
        self.touched.zero_()
        self.token_factor = 1.0
        for record in (self.doubts.reasons, self.loss_weights, self.passes, self.repeats):
            record.clear()
        self.produced.reset()
        self.consumed.reset()
        if self.relay is not None:
            self.relay.reset()
