"""Track, parameter by parameter, what ZeRO's buffers hold. DeepSpeed tracks it by micro-batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, AbstractSet

from ....registry import Patch

if TYPE_CHECKING:
    import torch


class Tally:
    """Parameters go by DeepSpeed's numbers."""

    def __init__(self, patch: Patch) -> None:
        self.summed: set[int] = set()  # have a gradient in this step
        self.zeroed: set[int] = set()  # their buffer is known to hold zeros
        self.incomplete = False  # a pass has ended, and the buffers of those that it missed are not yet up to date
        self._patch, self._has_mattered = patch, False

    def note_gradients(self, numbers: AbstractSet[int]) -> AbstractSet[int]:
        """Returns the parameters for which this is the first gradient of the step."""
        fresh = numbers - self.summed
        self.summed |= fresh
        self.zeroed -= numbers
        return fresh

    def report_unless_zero(self, buffer: torch.Tensor | None) -> None:
        """Report a nonzero buffer that stock would misuse. Reading one blocks the host, so none is read after a hit."""
        if buffer is not None and (self._has_mattered or buffer.any()):
            self._has_mattered = True
            self._patch.changed_results(on_every_rank=False)
