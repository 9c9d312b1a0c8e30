"""Hold back an optimizer's update of its loss scale until its step has removed the old one from the gradients."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ....registry import Handler, Original, Patch, Seam, Target
from ....views.wrappers import wrapper_of
from .._overrides import overriding


def with_late_growth(patch: Patch, overflow_parameter: str, *steps: Seam) -> Patch:
    """Give the patch its probe and handlers, for the optimizers that have these steps.

    An optimizer that already updates its scale last is unharmed: the scale is the same throughout the step either way.
    """

    def probe() -> None:
        for step in steps:
            step.expect(uses=["unscale_and_clip_grads"])
            Target(f"{step.path.rpartition('.')[0]}._update_scale").expect(takes=[overflow_parameter])

    def update_after(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_static = not getattr(vars(optimizer).get("loss_scaler"), "dynamic", True)  # a load may change this flag
        # ZeRO++'s error feedback rescales its buffers by the change that it sees right after the update.
        if is_static or getattr(optimizer, "zeropp_loco_param", None) is not None:
            return original(optimizer, *args, **kwargs)
        postponed: list[Callable[[], None]] = []
        with overriding(optimizer, _update_scale=functools.partial(_postpone, optimizer._update_scale, postponed)):
            result = original(optimizer, *args, **kwargs)
        wrapper = wrapper_of(optimizer)
        for update in postponed:
            before = wrapper.loss_scale()
            update()
            if (growth := wrapper.loss_scale() / before) != 1:
                patch.changed_results(f"at a step where the loss scale grew, gradients were {growth:g} times too small")
        return result

    return patch._replace(probe=probe, handlers=tuple(Handler(step, update_after) for step in steps))


def _postpone(update: Callable[..., None], postponed: list[Callable[[], None]], *args: Any, **kwargs: Any) -> None:
    """`update`'s one argument says whether the step has overflowed. A skipped step uses no scale, so need not wait."""
    if any((*args, *kwargs.values())):
        update(*args, **kwargs)
    else:
        postponed.append(functools.partial(update, *args, **kwargs))
