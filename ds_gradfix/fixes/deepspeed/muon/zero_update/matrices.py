"""Where the parts of Muon's matrices lie on all ranks, and how they travel to the ranks that orthogonalise them."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator


class Span(NamedTuple):
    """`length` elements of a flattened matrix from `start` on, which lie at `offset` in one rank's partition."""

    rank: int
    start: int
    offset: int
    length: int

    def in_matrix(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.view(-1).narrow(0, self.start, self.length)

    def in_partition(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.narrow(0, self.offset, self.length)


class Matrix(NamedTuple):
    param: Any
    shape: torch.Size
    spans: tuple[Span, ...]
    workers: tuple[int, ...]  # the ranks that orthogonalise it


Round = Sequence[Matrix]  # matrices that travel in one collective


def rounds_end_to_end(params: Sequence[Any], size: int, rank: int, offsets: Iterable[int] | None) -> list[Round]:
    """For a group that is cut into partitions of `size`. Each rank that has a part of a matrix works on all of it."""
    matrices = []
    for param, first in zip(params, offsets or itertools.accumulate([0, *(param.numel() for param in params)])):
        last, spans = first + param.numel(), []
        for owner in range(first // size, -(-last // size)):
            start, stop = max(first, owner * size), min(last, (owner + 1) * size)
            spans.append(Span(owner, start - first, start - owner * size, stop - start))
        if param.dim() > 1 and param.numel():
            matrices.append(Matrix(param, param.shape, tuple(spans), tuple(span.rank for span in spans)))
    split = [matrix for matrix in matrices if len(matrix.spans) > 1]  # at most two of them on each rank
    return [split, *([matrix] for matrix in matrices if matrix.workers == (rank,))]


def rounds_sliced(params: Sequence[Any], world: int) -> list[Round]:
    """For ZeRO-3, where each rank has a slice of every matrix. In a round, each rank works on one matrix."""
    matrices: list[Matrix] = []
    for param, offset in zip(params, itertools.accumulate([0, *(param.ds_tensor.ds_numel for param in params)])):
        size = param.ds_tensor.ds_numel
        if len(param.ds_shape) > 1 and param.ds_numel:
            starts = enumerate(range(0, param.ds_numel, size))
            spans = tuple(Span(rank, start, offset, min(size, param.ds_numel - start)) for rank, start in starts)
            matrices.append(Matrix(param, param.ds_shape, spans, (len(matrices) % world,)))
    return [matrices[first : first + world] for first in range(0, len(matrices), world)]


def collect(matrices: Round, flat: torch.Tensor, group: Any) -> dict[int, torch.Tensor]:
    """The matrices that this rank works on, by their index in the round, in fp32 and on the accelerator."""
    rank, device = dist.get_rank(group), get_accelerator().current_device_name()
    wholes = {
        index: torch.empty(matrix.shape, dtype=torch.float32, device=device)
        for index, matrix in enumerate(matrices)
        if rank in matrix.workers
    }
    moves = [(span.rank, to, index, span) for index, matrix, span in _spans(matrices) for to in matrix.workers]
    sent = [(to, span.in_partition(flat)) for source, to, _, span in moves if source == rank]
    received = [(source, span.in_matrix(wholes[index])) for source, to, index, span in moves if to == rank]
    _exchange(sent, received, group, any(source != to for source, to, _, _ in moves))
    return wholes


def hand_back(matrices: Round, wholes: dict[int, torch.Tensor], flat: torch.Tensor, group: Any) -> None:
    rank = dist.get_rank(group)
    moves = [
        (span.rank if span.rank in matrix.workers else matrix.workers[0], span.rank, index, span)
        for index, matrix, span in _spans(matrices)
    ]
    sent = [(to, span.in_matrix(wholes[index])) for source, to, index, span in moves if source == rank]
    received = [(source, span.in_partition(flat)) for source, to, _, span in moves if to == rank]
    _exchange(sent, received, group, any(source != to for source, to, _, _ in moves))


def _spans(matrices: Round) -> Iterator[tuple[int, Matrix, Span]]:
    return ((index, matrix, span) for index, matrix in enumerate(matrices) for span in matrix.spans)


def _exchange(
    sent: list[tuple[int, torch.Tensor]], received: list[tuple[int, torch.Tensor]], group: Any, between_ranks: bool
) -> None:
    """Each list has tensors with their peers, in an order on which the two ends agree."""
    if not between_ranks:
        for (_, source), (_, target) in zip(sent, received):
            target.copy_(source)
        return
    buffers, sizes, slots = [], [], []  # in each, first what is received and then what is sent
    for entries in (received, sent):
        entries.sort(key=lambda entry: entry[0])
        lengths, by_peer = [tensor.numel() for _, tensor in entries], [0] * dist.get_world_size(group)
        for (peer, _), length in zip(entries, lengths):
            by_peer[peer] += length
        buffers.append(torch.empty(sum(lengths), dtype=torch.float32, device=get_accelerator().current_device_name()))
        sizes.append(by_peer)
        slots.append(buffers[-1].split(lengths))
    for (_, source), slot in zip(sent, slots[1]):
        slot.copy_(source)
    dist.all_to_all_single(buffers[0], buffers[1], sizes[0], sizes[1], group=group)
    for (_, target), slot in zip(received, slots[0]):
        target.copy_(slot)
