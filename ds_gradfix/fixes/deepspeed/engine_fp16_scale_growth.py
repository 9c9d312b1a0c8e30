"""Let the dynamic loss scale grow after the step has removed it from the gradients, not before."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch

# For each wrapper that is inside `step`, the updates of its scale that wait for the end.
_postponed: dict[Any, list[Callable[[], None]]] = {}


def _update_after(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    updates = _postponed[wrapper] = []
    try:
        result = original(wrapper, *args, **kwargs)
    finally:
        del _postponed[wrapper]
    for update in updates:
        update()
    return result


def _postpone_growth(original: Callable[..., Any], wrapper: Any, skip: bool) -> None:
    if skip or wrapper not in _postponed:
        original(wrapper, skip)
    else:
        _postponed[wrapper].append(lambda: original(wrapper, skip))


def install(edits: Edits) -> None:
    from ...registry.shape import expect
    from ._fp16_wrappers import WRAPPERS

    for kind in WRAPPERS:
        expect(kind, "step", uses=["_update_scale", "unscale_and_clip_grads"])
        expect(kind, "_update_scale", takes=["skip"], uses=["cur_scale"])
        edits.wrap(kind, "step", _update_after)
        edits.wrap(kind, "_update_scale", _postpone_growth)


PATCH = Patch(
    id="engine-fp16-scale-growth",
    fault="fp16 without ZeRO halves the gradients of every step at which the dynamic loss scale grows",
    affected="",
    install=install,
    silent=True,
    changes_numbers="with fp16 and no ZeRO, a step at which the loss scale grows gets its whole gradient",
    configs=({"precision": ("fp16",), "zero_stage": (0,), "dynamic_loss_scale": (True,)},),
)
