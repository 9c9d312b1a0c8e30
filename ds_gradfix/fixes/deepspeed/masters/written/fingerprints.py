"""A short digest of tensors that is made on their device, so that neither a copy nor the host's masters are read."""

from __future__ import annotations

from typing import Sequence

import torch

_WIDTH = 1021  # odd, or a change of every sign would cancel in each row
_BATCH = 2**24  # elements that are joined at a time, which bounds the memory that it takes


def batches_of(tensors: Sequence[torch.Tensor]) -> list[slice]:
    """Cut the list into runs of one dtype. A large tensor is alone in its run, and so is not copied."""
    starts, elements = [], 0
    for index, tensor in enumerate(tensors):
        elements += tensor.numel()
        if not index or elements > _BATCH or tensor.dtype != tensors[index - 1].dtype:
            starts.append(index)
            elements = tensor.numel()
    return list(map(slice, starts, [*starts[1:], len(tensors)]))


@torch.no_grad()
def fingerprint(tensors: Sequence[torch.Tensor], batches: Sequence[slice]) -> torch.Tensor:
    """Row and column sums of the bits, laid out as a table. They show one changed element, a swap or flipped signs."""
    sums = []
    for batch in batches:
        bits = torch._C._nn.flatten_dense_tensors(list(tensors[batch])).view(torch.int16)
        rows = bits.numel() // _WIDTH
        table = bits[: rows * _WIDTH].view(rows, _WIDTH)
        sums += [table.sum(0, dtype=torch.int16), table.sum(1, dtype=torch.int16), bits[rows * _WIDTH :]]
    return torch.cat(sums)
