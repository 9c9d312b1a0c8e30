"""Keep the collectives of several optimizers in one sequence, when one backward pass reaches them all.

A rank that skips a parameter sends its bucket only at the end of the pass. Meanwhile its peers would go on to the next
engine's buckets. So an optimizer sends only when those that the pass reached earlier have nothing more to wait for.
"""

from __future__ import annotations

import weakref
from typing import Callable, Protocol

import torch

from .....views.graph import accumulator_of
from .....views.parameter import Param
from .....views.zero import Zero


class Order(Protocol):
    def awaits_gradients(self, optimizer: Zero) -> bool: ...
    def catch_up(self, optimizer: Zero) -> None: ...


class _Line:
    def __init__(self) -> None:
        self._graph_task, self._is_computed = -1, False
        # Weak, since a pass that raises leaves its members here.
        self._members: weakref.WeakKeyDictionary[Order, Callable[[], Zero | None]] = weakref.WeakKeyDictionary()

    def join(self, order: Order, optimizer: Zero) -> bool:
        """Returns whether `order` is sure to be first in the line."""
        graph_task = torch._C._current_graph_task_id()
        if graph_task == -1:
            return order not in self._members
        if graph_task != self._graph_task:
            self._graph_task, self._is_computed = graph_task, False
            self._members.clear()
        self._members.setdefault(order, weakref.ref(optimizer))
        if len(self._members) == 1:
            return True
        torch.autograd.Variable._execution_engine.queue_callback(self._note_end)
        return False

    def __contains__(self, order: Order) -> bool:
        return order in self._members

    def leave(self, order: Order) -> None:
        self._members.pop(order, None)

    def lets_send(self, order: Order) -> bool:
        if order in self._members:
            for earlier, optimizer in self._living():
                if earlier is order:
                    break
                if earlier.awaits_gradients(optimizer):
                    return False
                earlier.catch_up(optimizer)
        return True

    def catch_up_at_the_end(self) -> None:
        """Some releases end an engine's pass while autograd is still computing the next engine's gradients."""
        if len(self._members) > 1:
            self._note_end()
            if self._is_computed:
                for order, optimizer in self._living():
                    order.catch_up(optimizer)
                self._members.clear()

    def _note_end(self) -> None:
        """Autograd's final callbacks run outside any node, unless the pass is nested in another."""
        is_ours = torch._C._current_graph_task_id() == self._graph_task
        self._is_computed |= is_ours and torch._C._current_autograd_node() is None

    def _living(self) -> list[tuple[Order, Zero]]:
        return [(order, optimizer) for order, held in self._members.items() if (optimizer := held()) is not None]


def will_get_gradient(param: Param) -> bool:
    """Whether the running pass, which may be for some `inputs` only, will add to the parameter's gradient."""
    node = accumulator_of(param)
    return node is not None and torch._C._will_engine_execute_node(node)


LINE = _Line()
