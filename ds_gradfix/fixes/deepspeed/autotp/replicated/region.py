"""Read from autograd's graph which weights act between a block's column-parallel layers and its row-parallel one."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

import torch

# The backward nodes that bound a sharded region. Outside it, every rank has the whole gradient.
_ENTRIES = {f"{name}Backward" for name in ("ColumnParallel", "AsyncColumnParallel", "ScatterToTensorParallelRegion")}
_EXIT = "RowParallelBackward"


class Region(NamedTuple):
    inside: list[torch.Tensor]  # leaves whose gradient comes through the shard alone
    leaks: bool  # what feeds the column-parallel layers also reaches the shard past them


def _walk(starts: Iterable[Any], stops: set[str]) -> tuple[set[Any], list[Any]]:
    """The nodes that were reached, and those among them at which the walk stopped."""
    seen, stopped, waiting = set(), [], list(starts)
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(node).__name__ in stops:
            stopped.append(node)
        else:
            waiting += [parent for parent, _ in node.next_functions]
    return seen, stopped


def region_before(shard: torch.Tensor) -> Region:
    """`shard` is the input of a row-parallel layer."""
    nodes, edges = _walk([shard.grad_fn], {*_ENTRIES, _EXIT})
    inputs = [node.next_functions[0][0] for node in edges if type(node).__name__ in _ENTRIES]
    outside, _ = _walk(inputs, {_EXIT})
    return Region([node.variable for node in nodes - outside if hasattr(node, "variable")], bool(nodes & outside))
