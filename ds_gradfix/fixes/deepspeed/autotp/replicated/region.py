"""Read from autograd's graph which weights act between a block's column-parallel layers and its row-parallel one."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

import torch

# The backward nodes that bound a sharded region. Outside it, every rank has the whole gradient.
_ENTRIES = {f"{name}Backward" for name in ("ColumnParallel", "AsyncColumnParallel", "ScatterToTensorParallelRegion")}
_EXIT = "RowParallelBackward"


class Region(NamedTuple):
    inside: list[torch.Tensor]  # leaves whose gradient comes through the shard alone
    # Where a tensor from outside reaches the shard past the column-parallel layers: a node, and which of its inputs.
    leaks: list[tuple[Any, int]]


def _walk(starts: Iterable[Any], stops: set[str]) -> tuple[dict[Any, None], list[Any]]:
    """The nodes that were reached, in an order that is the same on all ranks, and those at which the walk stopped."""
    seen: dict[Any, None] = {}
    stopped, waiting = [], list(starts)
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen[node] = None
        if type(node).__name__ in stops:
            stopped.append(node)
        else:
            waiting += [parent for parent, _ in node.next_functions]
    return seen, stopped


def region_before(shard: torch.Tensor) -> Region:
    """`shard` is the input of a row-parallel layer."""
    nodes, edges = _walk([shard.grad_fn], {*_ENTRIES, _EXIT})
    inputs = [node.next_functions[0][0] for node in edges if type(node).__name__ in _ENTRIES]
    outside = _walk(inputs, {_EXIT})[0].keys() | {node for node in edges if type(node).__name__ == _EXIT}
    within = [node for node in nodes if node not in outside and type(node).__name__ not in _ENTRIES]
    leaks = [(node, place) for node in within for place, edge in enumerate(node.next_functions) if edge[0] in outside]
    return Region([node.variable for node in within if hasattr(node, "variable")], leaks if inputs else [])
