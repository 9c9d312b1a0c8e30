"""Where the hooks that DeepSpeed puts on a model's outputs lie in an autograd graph."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

from .....views.engine import Engine

_MARKS = "ds_gradfix.output_hooks"
# These run a backward pass of their own, which may reach parameters that the graph does not show.
_REENTRANT = ("Checkpoint", "Tiled")


class Mark:
    """Stands for one hook. It is kept on the graph node, and so lives as long as the hook."""

    __slots__ = ("engine",)

    def __init__(self, engine: Engine, output: Any) -> None:
        self.engine = engine
        output.grad_fn.metadata.setdefault(_MARKS, {}).setdefault(output.output_nr, self)


class Reach(NamedTuple):
    """What a gradient meets on its way down from the roots, up to the first hook on each path."""

    hooks: dict[Mark, Any]  # each with its node
    leaves: list[Any]
    reentrant: bool

    def bypasses_hooks(self) -> bool:
        """Whether a parameter gets gradient that has passed no hook. An input that requires a gradient is none."""
        import torch

        return not self.hooks or any(isinstance(leaf, torch.nn.Parameter) for leaf in self.leaves)

    def hooks_should_divide(self) -> bool:
        """Whether to leave the division with these hooks, which keeps the rounding of jobs that were right."""
        if self.reentrant or not self.hooks:
            return False
        if len(self.hooks) == 1:
            return True
        engines = {mark.engine for mark in self.hooks}
        if len(engines) == 1 and not self.leaves and _divides_exactly(*engines):
            return False  # dividing the loss gives the same bits, and saves a search of the whole graph
        return not self.hooks_are_nested()

    def hooks_are_nested(self) -> bool:
        """Whether one of the hooks also gets gradient that has passed another, as logits do from a loss."""
        marks_of = {node: node.metadata[_MARKS] for node in self.hooks.values()}
        seen = set(marks_of)
        waiting = list(seen)
        while waiting:
            for node, number in waiting.pop().next_functions:
                if node not in seen:
                    if node is not None:
                        seen.add(node)
                        waiting.append(node)
                elif node in marks_of and marks_of[node].get(number) in self.hooks:
                    return True
        return False


def _divides_exactly(engine: Engine) -> bool:
    """A power of two only shifts the exponent, unless fp16 runs out of it."""
    steps = engine.gradient_accumulation_steps()
    return steps & (steps - 1) == 0 and not (engine.fp16_enabled() or engine.torch_autocast_enabled())


def _parameters_recomputed_by(node: Any) -> Iterable[Any]:
    """Known if a checkpoint was given a module or its method."""
    import torch

    function = getattr(node, "run_function", None)
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", function)
    return owner.parameters() if isinstance(owner, torch.nn.Module) else ()


def reach_of(roots: Iterable[Any]) -> Reach:
    """Visits only what lies between the roots and the model's outputs, unless a path goes round them."""
    leaves: list[Any] = []
    hooks, reentrant, seen = {}, False, set()
    edges = [(root.node if hasattr(root, "node") else root.grad_fn, root.output_nr) for root in roots]
    while edges:
        node, number = edges.pop()
        if node is None:
            continue
        marks = node.metadata.get(_MARKS)
        if marks and number in marks:
            hooks[marks[number]] = node
        elif node not in seen:
            seen.add(node)
            below = node.next_functions
            edges += below
            if hasattr(node, "_forward_cls"):
                if any(word in type(node).__name__ for word in _REENTRANT):
                    reentrant = True
                    leaves += _parameters_recomputed_by(node)
            elif not below and hasattr(node, "variable"):
                leaves.append(node.variable)
    return Reach(hooks, leaves, reentrant)
