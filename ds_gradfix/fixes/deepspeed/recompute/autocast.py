"""Recompute a checkpointed function under the autocast of its forward pass, as torch's checkpoints do."""

from __future__ import annotations

from typing import Any, Callable

from ....registry import Handler, Original, Patch
from ..autocast.present import present_autocast
from . import seams


def _probe() -> None:
    seams.FORWARD.expect(uses=["run_function"], lacks=["autocast", "custom_fwd"])
    seams.BACKWARD.expect(uses=["run_function"], lacks=["autocast", "custom_bwd"])
    seams.NON_REENTRANT.expect(uses=["function"], lacks=["autocast"])


class _UnderAutocast:
    def __init__(self, function: Callable[..., Any], autocast: Callable[[], Any]) -> None:
        self._function, self._autocast = function, autocast
        self.func = getattr(function, "func", function)  # as on a `partial`, for those who look for the module

    def __call__(self, *args: Any) -> Any:
        if present_autocast() is not None:
            return self._function(*args)
        PATCH.changed_results(on_every_rank=False)
        with self._autocast():
            return self._function(*args)


def _note_autocast(original: Original, ctx: Any, *args: Any) -> Any:
    result = original(ctx, *args)
    if autocast := present_autocast():
        ctx.run_function = _UnderAutocast(ctx.run_function, autocast)
    return result


def _keep_autocast(original: Original, function: Callable[..., Any], *args: Any) -> Any:
    autocast = present_autocast()
    return original(function if autocast is None else _UnderAutocast(function, autocast), *args)


PATCH: Patch = Patch(
    id="recompute-autocast",
    fault="deepspeed.checkpointing recomputes outside autocast, so backward crashes or follows another computation",
    silent=True,
    changes_numbers="a checkpointed function is recomputed under the autocast of its forward pass",
    only_if="the model calls deepspeed.checkpointing under autocast",
    probe=_probe,
    handlers=(Handler(seams.FORWARD, _note_autocast), Handler(seams.NON_REENTRANT, _keep_autocast)),
)
