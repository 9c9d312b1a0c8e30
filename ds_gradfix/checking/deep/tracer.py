"""Everything that the deep check puts into torch for its step, and takes out again."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from ...registry import Edits
from ...views.layout import Layout, Sharing
from ..report import BUSY
from . import collectives, operations, torch_internals
from .books import Role
from .boxes import Box, reals_in
from .crossings import book_roots
from .functions import Functions
from .kinds import kind_of
from .trace import Trace


class _Mode(torch.overrides.TorchFunctionMode):
    """There is one, so that whichever thread ends a step, the next one finds it."""

    tracer: Tracer | None = None

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        tracer, kind = self.tracer, kind_of(function)
        if tracer is None or kind.is_inert or not tracer.trace.is_following():
            return function(*args, **(kwargs or {}))
        return operations.follow(tracer.trace, function, kind, args, kwargs or {})


_MODE = _Mode()


class Tracer:
    """Follows the thread that makes it, until `stop`. `key` is the same on all ranks, and differs from step to step.

    One runs at a time. If its engine `has_waited` for a whole step, it displaces one whose model has not trained since.
    """

    def __init__(self, layout: Layout, sharing: Sharing, key: str, has_waited: bool) -> None:
        self.trace = trace = Trace(layout, sharing)
        self._collectives = collectives.Collectives(trace, key)
        self._functions = Functions(trace, functools.partial(torch_internals.set_mode, _MODE, True))
        self._edits, self._around_compiled = Edits(), Edits()
        self._compiled: list[tuple[Box | None, bool]] = []  # for each such call that runs: whether the mode was on
        trace.on_failure = self._collectives.withdraw
        if has_waited and (other := _MODE.tracer) is not None and not other.trace.books.reached:
            other.trace.fail(BUSY)
            other.stop()
        if lacking := torch_internals.missing():
            trace.fail(f"torch {torch.__version__} has no {lacking}")
        elif _MODE.tracer is not None:
            trace.fail(BUSY)
        else:
            _MODE.tracer, trace.thread = self, threading.get_ident()
            torch_internals.intercept_compiled_calls(self._around_compiled, self._enter_compiled, self._exit_compiled)
            self._intercept()
            torch_internals.set_mode(_MODE, True)

    def stop(self) -> None:
        if _MODE.tracer is self:
            _MODE.tracer = self.trace.thread = None
            torch_internals.set_mode(_MODE, False)
            self._edits.undo()
            self._around_compiled.undo()
            self.trace.release()

    def _intercept(self) -> None:
        torch_internals.intercept_functions(self._edits, self._functions.apply)
        torch_internals.intercept_scripted_calls(self._edits, self._run_scripted)
        torch_internals.intercept_passes(self._edits, self._around_pass)
        for name in (*collectives.IN_PLACE, *collectives.INTO_OTHERS, *collectives.NOT_FOLLOWED):
            if hasattr(dist.ProcessGroup, name):  # the methods, since scripts keep aliases of the functions
                handler = functools.partial(self._collectives.run, name)
                torch_internals.intercept_method(self._edits, dist.ProcessGroup, name, handler)
        # Under any mode, torch's encoder layers would leave their fused path, and round differently.
        asks = torch.overrides.has_torch_function
        self._edits.set(torch.overrides, "has_torch_function", functools.partial(_without_the_mode, asks))

    def _run_scripted(self, call: Callable[..., Any], scripted: Any, *args: Any, **kwargs: Any) -> Any:
        """No mode sees into it, but its backward is torch's own."""
        if (box := self._box_for("TorchScript", (args, kwargs))) is None:
            return call(scripted, *args, **kwargs)
        result = self.trace.unfollowed(call, scripted, *args, **kwargs)
        self._cut(box, result, Role.TRUSTED)
        return result

    def _box_for(self, name: str, arguments: Any) -> Box | None:
        if self.trace.is_following() and self.trace.table.inside is None and torch.is_grad_enabled():
            with self.trace.aside:
                return Box(self.trace, name, arguments, may_repeat=False)
        return None

    def _cut(self, box: Box | None, result: Any, role: Role, why_unjudged: str = "") -> None:
        if box is not None and not self.trace.failure:
            with self.trace.aside:
                box.cut(reals_in(result), role, why_unjudged)

    @contextlib.contextmanager
    def _around_pass(self, roots: Sequence[Any], gradients: Sequence[Any], is_whole: bool) -> Iterator[None]:
        trace, books = self.trace, self.trace.books
        if trace.thread not in (None, threading.get_ident()):  # another thread trains something else
            yield
            return
        is_booked = is_whole and trace.is_following() and trace.table.inside is None
        thread, trace.thread, open_calls = trace.thread, None, len(trace.leaves.open_calls)
        books.passes.append(is_booked)
        is_outermost = is_booked and len(books.passes) == 1
        books.nested_passes += is_booked and not is_outermost
        if is_booked:
            with trace.aside:
                trace.headroom.ask_for(0)
                book_roots(trace, roots, gradients)
                if is_outermost:
                    trace.leaves.surround_hooks()
        try:
            yield
            if is_outermost:
                books.end_turn()
        except BaseException:  # which leaves flux on the way
            books.strike_turn()
            raise
        finally:
            books.passes.pop()
            del trace.leaves.open_calls[open_calls:]
            trace.thread = thread

    def _enter_compiled(self, arguments: Any) -> None:
        """Dynamo would compile anew with our code in it, so all of that is taken out until the call returns."""
        box, was_on = None, torch_internals.set_mode(_MODE, False)
        if not self._compiled:
            self._edits.undo()
            box = self._box_for("compiled code", arguments)
        self._compiled.append((box, was_on))

    def _exit_compiled(self, result: Any) -> None:
        if not self._compiled:  # the step began inside it
            return
        box, was_on = self._compiled.pop()
        if not self._compiled:
            self._intercept()
        self._cut(box, result, Role.UNJUDGED, "set TORCHDYNAMO_DISABLE=1 for a deep check")
        torch_internals.set_mode(_MODE, was_on)


def _without_the_mode(function: Callable[..., Any], *args: Any) -> Any:
    was_on = torch_internals.set_mode(_MODE, False)
    try:
        return function(*args)
    finally:
        torch_internals.set_mode(_MODE, was_on)
