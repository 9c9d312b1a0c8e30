"""What the parts of the deep check share during its step."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, ContextManager

from ...views.layout import Layout, Sharing
from ..graphs import GRAPHS
from ..ledger.doubts import as_failure
from . import memory, torch_internals
from .books import Books
from .leaves import Leaves
from .table import TangentTable


class _Aside:
    """Around the check's own work. The job notices none of it, and an error there ends only the deep check."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._local = trace, threading.local()

    def __enter__(self) -> None:
        contexts = torch_internals.unseen()
        vars(self._local).setdefault("stack", []).append(contexts)
        for each in contexts:
            each.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        for each in reversed(self._local.stack.pop()):
            each.__exit__(None, None, None)
        if isinstance(error, Exception):
            self._trace.fail(memory.TOO_LITTLE if memory.is_out_of_memory(error) else as_failure(error))
        return isinstance(error, Exception)


class Trace:
    def __init__(self, layout: Layout, sharing: Sharing) -> None:
        self.aside: ContextManager[None] = _Aside(self)
        self.sharing = sharing
        self.books, self.headroom = (
            Books(compares_copies=sharing.tensor_group is not None),
            memory.Headroom(layout.device),
        )
        self.leaves = Leaves(layout.parameters, self.books, self.aside)
        self.table = TangentTable(self.leaves.draw_for)
        self.held: weakref.WeakSet[Any] = weakref.WeakSet()  # hooks that hold tangents; each has `release`
        self.thread: int | None = None  # the one whose operations are followed just now
        self.failure = ""
        self.on_failure: Callable[[], None] = lambda: None
        # Counted so that a Function can tell what happened while it ran:
        self.collectives = 0  # of any code
        self.models_collectives = 0
        self.stops = 0  # changes to the gradient that are meant, and parts that were not followed

    def is_following(self) -> bool:
        is_on = self.thread == threading.get_ident() and not self.failure
        return is_on and not (torch_internals.is_in_a_transform() or GRAPHS.are_being_made())

    def fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self.release()
            self.on_failure()

    def release(self) -> None:
        self.leaves.remove_hooks()
        self.table.clear()
        for holder in list(self.held):
            holder.release()

    def unfollowed(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.thread != threading.get_ident():
            return call(*args, **kwargs)
        thread, self.thread = self.thread, None
        try:
            return call(*args, **kwargs)
        finally:
            self.thread = thread
