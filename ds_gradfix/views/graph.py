"""What autograd shows of a backward pass, and of the parameters that it will reach."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

if TYPE_CHECKING:
    import torch


def as_list(tensors: Any) -> list[Any]:
    """For the arguments of `torch.autograd.backward`, which takes one tensor or edge, or several."""
    return [tensors] if hasattr(tensors, "output_nr") else list(tensors)


def edges_from(roots: Iterable[Any]) -> list[tuple[Any, int]]:
    """Each root's node, and which of its outputs the root is. torch reports what is no root."""
    proper = (root for root in roots if hasattr(root, "output_nr"))
    return [(root.node if hasattr(root, "node") else root.grad_fn, root.output_nr) for root in proper]


def accumulator_of(leaf: Any) -> Any:
    """The node that adds to its `.grad`, or None if it needs no gradient."""
    import torch

    with torch.enable_grad():
        view = leaf.view_as(leaf).grad_fn
    return view and view.next_functions[0][0]


def is_in_a_pass() -> bool:
    """Whether autograd is running the caller, as it runs a hook or a reentrant checkpoint's recomputation."""
    import torch

    return torch._C._current_graph_task_id() != -1


def is_a_query() -> bool:
    """In a tensor's hook: whether the pass returns gradients, as `torch.autograd.grad` does, and accumulates none."""
    import torch

    if not torch.autograd._is_checkpoint_valid():
        return True
    # A query for the gradient of this very tensor looks like a whole pass, except that it ends here.
    below = [node for node, _ in getattr(torch._C._current_autograd_node(), "next_functions", ()) if node is not None]
    return bool(below) and not any(map(torch._C._will_engine_execute_node, below))


def retains_graph(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """For the arguments of `torch.autograd.backward` or `grad`, from `retain_graph` on."""
    given = dict(zip(("retain_graph", "create_graph"), args), **kwargs)
    return bool(given.get("create_graph") if given.get("retain_graph") is None else given["retain_graph"])


def module_recomputed_by(node: Any) -> torch.nn.Module | None:
    """For a reentrant checkpoint, whose graph is built only in backward. Known if it was given a module or a method."""
    import torch

    function = getattr(node, "run_function", None)
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None
