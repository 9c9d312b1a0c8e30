"""Tell from the graph of the running pass which parameters it cannot reach, so that no gradient waits for those."""

from __future__ import annotations

from typing import Any, Iterable

from .....views.graph import as_list, edges_from, module_recomputed_by


class Prospects:
    """A custom `Function` may run a pass of its own, which the graph does not show.

    So a graph is believed only if each of its kinds of `Function` has been in a pass that brought no surprise.
    """

    def __init__(self) -> None:
        self._harmless: set[str] = set()
        self.forget_pass()

    def forget_pass(self) -> None:
        self._shown: set[int] | None = None  # the `id` of each leaf
        self._functions: set[str] = set()
        self._is_whole = True

    def read(self, roots: Any) -> None:
        """Visit the whole graph, at most once in a pass."""
        if self._shown is not None or roots is None:
            return
        self._shown, seen = set(), set()
        waiting = [node for node, _ in edges_from(as_list(roots))]
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "_forward_cls"):
                self._functions.add(type(node).__name__)
                if (module := module_recomputed_by(node)) is not None:
                    self._shown.update(map(id, module.parameters()))
                elif hasattr(node, "run_function"):
                    self._is_whole = False
            elif hasattr(node, "variable"):
                self._shown.add(id(node.variable))

    def rules_out(self, param: Any, roots: Any) -> bool:
        self.read(roots)
        if roots is None or self._shown is None or id(param) in self._shown:
            return False
        return self._is_whole and self._functions <= self._harmless

    def learn_from(self, reached: Iterable[Any]) -> None:
        if self._shown is not None and self._shown.issuperset(map(id, reached)):
            self._harmless |= self._functions
