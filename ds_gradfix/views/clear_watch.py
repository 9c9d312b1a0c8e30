"""Notice that a script clears gradients, although ZeRO has already taken them out of `.grad`.

Clearing a `.grad` that is None leaves no trace, and scripts do it in many ways: on the engine, on either optimizer, on
any module, or by hand. All but one go through `Parameter.grad`, so that is observed, but only while a watch is open.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
import weakref
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch
from torch.nn import Parameter

from .parameter import Param

# Their code touches `.grad` for reasons of its own, except in a function named `zero_grad` or a helper of one.
_LIBRARIES = ("torch", "deepspeed", "ds_gradfix")
_real_grad: Any = torch.Tensor.grad
_open: weakref.WeakSet[ClearWatch] = weakref.WeakSet()


class Clears(NamedTuple):
    certain: set[Param]
    # Read after they were emptied, each at a file and line. A clear behind `if p.grad is not None` looks like a log.
    doubtful: dict[Param, str]


class ClearWatch:
    """Open from its creation."""

    def __init__(self, inner_optimizer: Any = None) -> None:
        self.cleared: set[int] = set()  # all three by `id`
        self.found_absent: dict[int, tuple[str, int]] = {}
        self.found_present: dict[int, tuple[str, int]] = {}
        self.cleared_all = False
        self.first_clear: tuple[object, ...] = ()  # the calls that led to it, if `notes_calls`
        self.notes_calls = False
        self.inner_optimizer: Any = None
        if inner_optimizer is not None:
            self.follow(inner_optimizer)
        if "grad" not in vars(Parameter):
            Parameter.grad = _WATCHED_GRAD  # type: ignore[assignment]
        _open.add(self)

    def follow(self, inner_optimizer: Any) -> None:
        """It holds copies of the parameters, so its `zero_grad` touches none of them."""
        self.inner_optimizer = inner_optimizer
        vars(inner_optimizer).setdefault("zero_grad", _InnerZeroGrad(inner_optimizer))

    def close(self) -> None:
        if self not in _open:
            return
        _open.remove(self)
        inner = self.inner_optimizer
        is_ours = inner is not None and isinstance(vars(inner).get("zero_grad"), _InnerZeroGrad)
        if is_ours and not any(watch.inner_optimizer is inner for watch in _open):
            del inner.zero_grad
        if not _open and vars(Parameter).get("grad") is _WATCHED_GRAD:
            del Parameter.grad

    def note_clear(self) -> None:
        if self.notes_calls and not self.first_clear:
            self.first_clear = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))

    def has_seen_a_clear_of(self, parameters: Iterable[Param]) -> bool:
        return self.cleared_all or not self.cleared.isdisjoint(map(id, parameters))

    def has_emptied(self, parameters: Iterable[Param]) -> bool:
        """Whether the script has cleared some of them, and cleared or found empty all the others."""
        emptied = {*self.cleared, *self.found_absent}
        return self.cleared_all or (bool(self.cleared) and emptied.issuperset(map(id, parameters)))

    def clears_among(self, parameters: Callable[[], Iterable[Param]], finds_zeros: bool = False) -> Clears:
        """Closes the watch. Waits for the device only if the script has had one of these gradients in its hands.

        `finds_zeros` says that the optimizer itself zeroes a gradient as it takes it, so that zeros show no clear.
        """
        self.close()
        if not (self.cleared_all or self.cleared or self.found_absent or self.found_present):
            return Clears(set(), {})
        ours = {id(parameter): parameter for parameter in parameters()}
        cleared = set(ours) if self.cleared_all else ours.keys() & self.cleared
        handled, emptied = (ours.keys() & self.found_present) - cleared, self.found_absent
        if not any((held := ours[key].grad) is not None and held.any() for key in handled):
            if finds_zeros:
                emptied = {**self.found_present, **emptied}
            else:
                cleared |= handled - emptied.keys()  # zeroed in place
        kept = ours.keys() - cleared
        doubtful = {ours[key]: f"{file}:{line}" for key, (file, line) in emptied.items() if key in kept}
        return Clears({ours[key] for key in cleared}, doubtful)


@contextlib.contextmanager
def plain_grad() -> Iterator[None]:
    """While the compiler traces a function: it cannot trace the property."""
    is_watched = vars(Parameter).get("grad") is _WATCHED_GRAD
    if is_watched:
        del Parameter.grad
    try:
        yield
    finally:
        if is_watched and _open:
            Parameter.grad = _WATCHED_GRAD  # type: ignore[assignment]


class _InnerZeroGrad:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for watch in list(_open):
            if watch.inner_optimizer is self._optimizer:
                watch.cleared_all = True
                watch.note_clear()
        return type(self._optimizer).zero_grad(self._optimizer, *args, **kwargs)


def _is_helper_of_zero_grad(frame: Any) -> bool:
    for _ in range(2):  # a decorator may lie between
        frame = frame and frame.f_back
        if frame and frame.f_code.co_name == "zero_grad":
            return True
    return False


def _note(parameter: Param, held: Any, is_set: bool = False, now: Any = None) -> None:
    caller = sys._getframe(2)
    is_a_librarys = str(caller.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
    in_zero_grad = caller.f_code.co_name == "zero_grad" or (is_a_librarys and _is_helper_of_zero_grad(caller))
    if is_a_librarys and not in_zero_grad:
        return
    key = id(parameter)
    for watch in list(_open):
        # What replaces a None that the script has just found may be meant for unused parameters alone.
        if in_zero_grad or (is_set and (now is None or (held is None and key not in watch.found_absent))):
            if not watch.cleared:
                watch.note_clear()
            watch.cleared.add(key)
        else:
            found = watch.found_absent if held is None else watch.found_present
            found.setdefault(key, (caller.f_code.co_filename, caller.f_lineno))


def _get(parameter: Param) -> Any:
    held = _real_grad.__get__(parameter)
    _note(parameter, held)
    return held


def _set(parameter: Param, value: Any) -> None:
    held = _real_grad.__get__(parameter)
    _real_grad.__set__(parameter, value)
    _note(parameter, held, is_set=True, now=value)


def _delete(parameter: Param) -> None:
    _real_grad.__delete__(parameter)
    _note(parameter, None, is_set=True)


_WATCHED_GRAD = property(_get, _set, _delete, _real_grad.__doc__)
