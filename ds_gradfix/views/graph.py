"""What an autograd graph shows of the parameters that a backward pass will reach."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable

if TYPE_CHECKING:
    import torch


def as_list(tensors: Any) -> list[Any]:
    """For the arguments of `torch.autograd.backward`, which takes one tensor or edge, or several."""
    return [tensors] if hasattr(tensors, "output_nr") else list(tensors)


def edges_from(roots: Iterable[Any]) -> list[tuple[Any, int]]:
    """Each root's node, and which of its outputs the root is. torch reports what is no root."""
    proper = (root for root in roots if hasattr(root, "output_nr"))
    return [(root.node if hasattr(root, "node") else root.grad_fn, root.output_nr) for root in proper]


def module_recomputed_by(node: Any) -> torch.nn.Module | None:
    """For a reentrant checkpoint, whose graph is built only in backward. Known if it was given a module or a method."""
    import torch

    function = getattr(node, "run_function", None)
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None
