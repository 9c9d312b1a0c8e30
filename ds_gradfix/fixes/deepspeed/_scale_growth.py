"""Hold back an optimizer's update of its loss scale until its step has removed the old one from the gradients."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits
from ...registry.shape import expect

# For each optimizer that is inside `step`, the updates of its scale that wait for the end.
_postponed: dict[Any, list[Callable[[], None]]] = {}


def _update_after(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    updates = _postponed[optimizer] = []
    try:
        result = original(optimizer, *args, **kwargs)
    finally:
        del _postponed[optimizer]
    for update in updates:
        update()
    return result


def _postpone_growth(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    overflow = any((*args, *kwargs.values()))
    # ZeRO++'s error feedback rescales its buffers by the change that it sees right after this call.
    if overflow or optimizer not in _postponed or getattr(optimizer, "zeropp_loco_param", None) is not None:
        original(optimizer, *args, **kwargs)
    else:
        _postponed[optimizer].append(lambda: original(optimizer, *args, **kwargs))


def grow_after_step(edits: Edits, kind: type, overflow_parameter: str) -> None:
    """Harmless if `kind` already has the right order: the scale is the same throughout the step either way."""
    expect(kind, "step", uses=["unscale_and_clip_grads"])
    expect(kind, "_update_scale", takes=[overflow_parameter])
    edits.wrap(kind, "step", _update_after)
    edits.wrap(kind, "_update_scale", _postpone_growth)
