"""Where the hooks that DeepSpeed puts on a model's outputs lie in an autograd graph."""

from __future__ import annotations

from typing import Any, Container, Iterable, NamedTuple

from ....views.engine import Engine
from ....views.graph import edges_from, module_recomputed_by

_MARKS, _UNHOOKED = "ds_gradfix.output_hooks", "ds_gradfix.unhooked_output"
# These run a backward pass of their own, which may reach parameters that the graph does not show.
_REENTRANT = ("Checkpoint", "Tiled")


class Mark:
    """Stands for one hook. It is kept on the graph node, and so lives as long as the hook."""

    __slots__ = ("engine",)

    def __init__(self, engine: Engine, output: Any) -> None:
        self.engine = engine
        output.grad_fn.metadata.setdefault(_MARKS, {}).setdefault(output.output_nr, self)


class Division:
    """For one pass: only the hooks in `hooks` divide. With `alike_only`, so do those of engines with other `steps`.

    `steps` is 0 if each engine has its own, and its parameters' gradients are divided one by one.
    """

    def __init__(self, steps: int, hooks: Container[Mark] = (), alike_only: bool = False) -> None:
        self.steps, self._hooks, self._alike_only = steps, hooks, alike_only
        self.muted: set[Mark] = set()  # the others that the pass has met

    def mutes(self, mark: Mark) -> bool:
        steps = mark.engine.gradient_accumulation_steps()
        if mark in self._hooks or steps == 1 or (self._alike_only and steps != self.steps):
            return False
        self.muted.add(mark)
        return True


def mark_unhooked(engine: Engine, output: Any) -> None:
    """For an output in which DeepSpeed has not found it, such as a dataclass."""
    output.grad_fn.metadata[_UNHOOKED] = engine


class Reach(NamedTuple):
    """What a gradient meets on its way down from the roots, up to the first hook on each path."""

    hooks: dict[Mark, Any]  # each with its node
    leaves: list[Any]
    reentrant: bool
    unhooked: list[Engine]  # whose outputs it has passed, though they have no hook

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


def _leaves_at(node: Any) -> Iterable[Any]:
    if not hasattr(node, "_forward_cls"):
        return (node.variable,) if hasattr(node, "variable") else ()
    module = module_recomputed_by(node)
    return () if module is None else module.parameters()


def hooks_divide_each_once(roots: Iterable[Any], engines: Iterable[Engine]) -> bool:
    """Whether the hooks, left alone, give each of these engines its own division. It visits the whole graph."""
    wanted = {id(p): engine.gradient_accumulation_steps() for engine in engines for p in engine.module.parameters()}
    paths, seen = [(node, number, 1) for node, number in edges_from(roots)], set()
    while paths:
        node, number, divisor = paths.pop()
        if node is None:
            continue
        if (mark := node.metadata.get(_MARKS, {}).get(number)) is not None:
            if divisor != 1:
                return False
            divisor = mark.engine.gradient_accumulation_steps() if getattr(mark.engine, "_scale_wrt_gas", True) else 1
        if (node, divisor) not in seen:
            seen.add((node, divisor))
            paths += [(below, output, divisor) for below, output in node.next_functions]
            if any(wanted.get(id(leaf), divisor) != divisor for leaf in _leaves_at(node)):
                return False
    return True


def engines_hooked_beneath(roots: Iterable[Any]) -> set[Engine]:
    """It visits the whole graph."""
    nodes, seen = [node for node, _ in edges_from(roots)], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [below for below, _ in node.next_functions]
    return {mark.engine for node in seen for mark in node.metadata.get(_MARKS, {}).values()}


def reach_of(roots: Iterable[Any]) -> Reach:
    """Visits only what lies between the roots and the model's outputs, unless a path goes round them."""
    leaves: list[Any] = []
    hooks, reentrant, unhooked, seen = {}, False, [], set()
    edges = edges_from(roots)
    while edges:
        node, number = edges.pop()
        if node is None:
            continue
        notes = node.metadata
        if _MARKS in notes and number in notes[_MARKS]:
            hooks[notes[_MARKS][number]] = node
        elif node not in seen:
            seen.add(node)
            below = node.next_functions
            edges += below
            if _UNHOOKED in notes:
                unhooked.append(notes[_UNHOOKED])
            if hasattr(node, "_forward_cls") and any(word in type(node).__name__ for word in _REENTRANT):
                reentrant = True
                leaves += _leaves_at(node)
            elif not below:
                leaves += _leaves_at(node)
    return Reach(hooks, leaves, reentrant, unhooked)
