"""Where each parameter's weights and master copy lie, and which ranks share it."""

from __future__ import annotations

import enum
import itertools
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

if TYPE_CHECKING:
    import torch
    from torch import nn


class UnknownLayout(Exception):
    """The message says, in a user's words, what is not understood."""


class Split(enum.Enum):
    """What the framework declares of a parameter's counterparts on the other tensor-parallel ranks."""

    SHARDS = enum.auto()
    SUMMED = enum.auto()  # copies, each of which gets a part of the gradient
    AVERAGED = enum.auto()
    UNDECLARED = enum.auto()  # copies that each get the whole gradient, unless somebody forgot a mark


class Identity(NamedTuple):
    """Equal on all ranks that hold the same values, and whose gradients are to be added."""

    family: tuple[str | int, ...]  # equal on tensor-parallel counterparts too
    part: int
    numel: int


class Placed(NamedTuple):
    name: str
    parameter: nn.Parameter
    identity: Identity
    split: Split
    stage: int | None = None
    tied: bool = False  # to a parameter of another stage
    is_table: bool = False  # an embedding, few of whose rows get a gradient


class Piece(NamedTuple):
    """`length` elements of a flattened parameter from `start` on, which lie at `offset` in some tensor."""

    parameter: int  # its id
    start: int
    offset: int
    length: int


class Holding(NamedTuple):
    tensor: torch.Tensor
    pieces: tuple[Piece, ...]


class Layout(NamedTuple):
    """One rank's part of a job. The functions are asked anew at each step."""

    parameters: Sequence[Placed]
    device: torch.device
    replicas: float  # what the sum of the ranks' gradients is divided by
    data_ranks: int  # that read different samples
    dtypes: frozenset[torch.dtype]  # in which gradients are summed or sent
    masters: Callable[[], Sequence[Holding]]  # the tensors that the inner optimizers step
    weights: Callable[[], Sequence[Holding]]  # the tensors that the model computes with
    only_clipped: Callable[[], Sequence[Holding]] = tuple  # in no optimizer, but part of the clipping norm
    drops_frozen: bool = True  # the optimizer forgot the parameters that were frozen when it was built
    steps_in_parts: bool = False  # some masters are updated before the others have their gradients
    gathers_late: bool = False  # updated weights arrive only when the next forward pass needs them


class Sharing(NamedTuple):
    """Who computes a rank's loss with it."""

    tensor_group: torch.distributed.ProcessGroup | None  # None without tensor parallelism
    sequence_ranks: int  # each has a part of a sequence, and either its part of the loss or the whole


def full_numel(parameter: torch.Tensor) -> int:
    """Under ZeRO-3 a parameter at rest is empty."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def whole(parameter: torch.Tensor, tensor: torch.Tensor | None = None) -> Holding:
    return Holding(parameter if tensor is None else tensor, (Piece(id(parameter), 0, 0, parameter.numel()),))


def laid_end_to_end(
    master: torch.Tensor, parameters: Sequence[torch.Tensor], rank: int = 0, offsets: Iterable[int] | None = None
) -> Holding:
    """`master` is this rank's equal part of the parameters."""
    first, last = rank * master.numel(), (rank + 1) * master.numel()
    sizes = [parameter.numel() for parameter in parameters]
    pieces = []
    for parameter, size, offset in zip(parameters, sizes, offsets or itertools.accumulate([0, *sizes])):
        start, stop = max(offset, first), min(offset + size, last)
        if start < stop:
            pieces.append(Piece(id(parameter), start - offset, start - first, stop - start))
    return Holding(master, tuple(pieces))


def readable_parameters(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Parameter]]:
    """Leaves out frozen parameters that are not plain floats, as quantised ones are not, and refuses trainable ones."""
    import torch

    for prefix, root in roots.items():
        for name, parameter in root.named_parameters(prefix):
            is_plain = type(parameter.data) is torch.Tensor and parameter.layout is torch.strided
            if is_plain and parameter.is_floating_point() and not parameter.is_meta:
                if full_numel(parameter):
                    yield name, parameter
            elif parameter.requires_grad:
                raise UnknownLayout(f"{name} is a {type(parameter.data).__name__} of {parameter.dtype}")


def embedding_tables(roots: Iterable[nn.Module]) -> set[int]:
    """The ids of the weights of nn.Embedding and of its parallel and fused relatives."""
    modules = (module for root in roots for module in root.modules() if hasattr(module, "num_embeddings"))
    return {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}


def lowest_rank(group: torch.distributed.ProcessGroup | None) -> int:
    """Tells the groups of one kind apart."""
    import torch

    return 0 if group is None else int(min(torch.distributed.get_process_group_ranks(group)))
