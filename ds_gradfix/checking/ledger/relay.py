"""Fingerprints of what crosses between pipeline stages, taken on both sides.

A gradient's samples are multiplied by a function of its activation's. So sums over all tensors, micro-batches and
pipelines still tell when a gradient goes to the wrong tensor or micro-batch, and need no more memory than one of them.
"""

from __future__ import annotations

import torch

from .samples import PER_TENSOR, Places, take

ACTIVATIONS, GRADIENTS = range(2)
EARLIER, LATER = range(2)  # the two sides of a boundary; boundary n follows stage n
VALUES, SQUARES, SEEN = range(3)


def is_followed(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (value.is_floating_point() or value.is_complex())
        and value.layout is torch.strided
        and value.numel() > 0
    )


class Relay:
    def __init__(self, stages: int, device: torch.device) -> None:
        self.stages, self._places = stages, Places()
        self.sums = torch.zeros(stages - 1, 2, 2, 3, PER_TENSOR, dtype=torch.float32, device=device)
        self.scale: torch.Tensor | None = None  # known on the last stage: from raw gradients to PyTorch's
        self.dtypes: set[torch.dtype] = set()
        # How many activations have a graph, real and complex ones apart: stock gives every real one a graph.
        self.graphs = torch.zeros(stages - 1, 2, 2, dtype=torch.float32, device="cpu")

    def reset(self) -> None:
        self.sums.zero_()
        self.graphs.zero_()
        self.scale = None

    def activation(self, boundary: int, side: int, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the stamp that `gradient` needs."""
        if tensor.requires_grad:
            self.graphs[boundary, side, int(tensor.is_complex())] += 1
        values = self._sample(tensor).nan_to_num(7.0).atan()
        self._add(boundary, ACTIVATIONS, side, values)
        return values + 2

    def gradient(self, boundary: int, side: int, stamp: torch.Tensor, tensor: torch.Tensor, factor: float = 1) -> None:
        self.dtypes.add(tensor.dtype)
        self._add(boundary, GRADIENTS, side, self._sample(tensor) * stamp * factor)

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        values = take(tensor.resolve_conj(), self._places.of(tensor, PER_TENSOR))
        return (values.real + values.imag / 2 if values.is_complex() else values).to(self.sums)

    def _add(self, boundary: int, kind: int, side: int, values: torch.Tensor) -> None:
        self.sums[boundary, kind, side] += torch.stack([values, values.square(), torch.ones_like(values)])
