"""Hold back an optimizer's update of its loss scale until its step has removed the old one from the gradients."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ....registry import Field, Handler, Original, Patch, Seam
from ....views.optimizers import loss_scale_of


def with_late_growth(patch: Patch, overflow_parameter: str, *optimizers: tuple[Seam, Seam]) -> Patch:
    """Give the patch its probe and handlers, for optimizers given by their step and their update of the scale.

    Harmless for one that already has the right order: the scale is the same throughout the step either way.
    """
    postponed: Field[list[Callable[[], None]]] = Field(patch.id, lambda optimizer: [])  # only while inside `step`

    def probe() -> None:
        for step, update_scale in optimizers:
            step.expect(uses=["unscale_and_clip_grads"])
            update_scale.expect(takes=[overflow_parameter])

    def update_after(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        updates = postponed.of(optimizer)
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            postponed.drop(optimizer)
        for update in updates:
            before = loss_scale_of(optimizer)
            update()
            if (growth := loss_scale_of(optimizer) / before) != 1:
                patch.changed_results(f"at a step where the loss scale grew, gradients were {growth:g} times too small")
        return result

    def postpone(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        updates, overflow = postponed.get(optimizer), any((*args, *kwargs.values()))
        # ZeRO++'s error feedback rescales its buffers by the change that it sees right after this call.
        if overflow or updates is None or getattr(optimizer, "zeropp_loco_param", None) is not None:
            original(optimizer, *args, **kwargs)
        else:
            updates.append(functools.partial(original, optimizer, *args, **kwargs))

    handlers = [Handler(*pair) for seams in optimizers for pair in zip(seams, (update_after, postpone))]
    return patch._replace(probe=probe, handlers=tuple(handlers))
