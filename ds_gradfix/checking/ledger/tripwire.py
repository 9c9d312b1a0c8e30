"""Notice that a script changes gradients where the framework keeps them, out of sight of `.grad`."""

from __future__ import annotations

from typing import Callable, Iterable

import torch

from .samples import Places, take

_MOST_TENSORS, _PER_TENSOR = 64, 8  # only a change to most gradients matters


class Tripwire:
    def __init__(self, gradients: Callable[[], Iterable[torch.Tensor]], device: torch.device) -> None:
        self._gradients, self._device, self._places = gradients, device, Places()
        self._left: torch.Tensor | None = None

    def _read(self) -> torch.Tensor:
        tensors = [each for each in self._gradients() if each.numel()]
        chosen = tensors[:: len(tensors) // _MOST_TENSORS + 1]
        samples = [take(each, self._places.of(each, _PER_TENSOR)).to(self._device, torch.float32) for each in chosen]
        return torch.cat([torch.zeros(0, dtype=torch.float32, device=self._device), *samples]).nan_to_num()

    def set(self) -> None:
        """The script is about to have control."""
        self._left = self._read()

    def is_tripped(self) -> torch.Tensor | bool:
        """The framework has control again."""
        left, self._left = self._left, None
        if left is None:
            return False
        now = self._read()
        return now.shape != left.shape or (now != left).sum() > (left != 0).sum() / 4
