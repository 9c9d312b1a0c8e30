"""Stop a job that skips one step after another, with no loss scale left to lower."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ....errors import GradfixError
from ....registry import Field, Patch
from ....views.engine import Engine
from ..engine.seams import TAKE_STEP
from ..passes import events
from ..zero.names import listed
from .gradient_scale import gradient_scale

if TYPE_CHECKING:
    from torch import Tensor

MOST_SKIPS = 25  # in a row; a run of bad batches is shorter


class _Skips:
    """An unbroken run of skipped steps."""

    def __init__(self, engine: Engine) -> None:
        self.count, self.scale = 0, gradient_scale(engine)
        self.is_finite: dict[str, Tensor] = {}  # in the last step that is allowed
        self._hooks: list[Any] = []

    def watch_gradients(self, engine: Engine) -> None:
        trained = ((name, param) for name, param in engine.module.named_parameters() if param.requires_grad)
        self._hooks += [param.register_hook(functools.partial(self._note, name)) for name, param in trained]

    def _note(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            values = gradient._values() if gradient.is_sparse else gradient
            self.is_finite[name] = values.isfinite().all() & self.is_finite.get(name, True)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _count(engine: Engine, was_skipped: bool) -> None:
    skips = _SKIPS.get(engine)
    if skips is not None and (not was_skipped or 1 <= gradient_scale(engine) < skips.scale):
        _SKIPS.drop(engine)
    if not was_skipped:
        return
    skips = _SKIPS.of(engine)
    skips.count += 1
    if skips.count == MOST_SKIPS - 1:
        skips.watch_gradients(engine)
    elif skips.count >= MOST_SKIPS:
        _SKIPS.drop(engine)
        PATCH.acted()
        spoilt = [name for name, is_finite in skips.is_finite.items() if not is_finite]
        cause = f"that of {listed(spoilt)}" if spoilt else "another rank's, or the sum or the norm of the gradients,"
        raise GradfixError(
            f"DeepSpeed has skipped the last {MOST_SKIPS} steps, each for a gradient that is not finite, so the job "
            f"is not training. In the last one {cause} was not. Names are in the order of the backward pass, so look "
            "between the first and the loss, with torch.autograd.detect_anomaly()."
        )


PATCH = Patch(
    id="engine-endless-skips",
    fault="a job whose every step has a gradient that is not finite runs to its end without training",
    silent=True,
    only_if="a gradient is not finite in every step; the patch then gives an error",
    probe=lambda: TAKE_STEP.expect(uses=["overflow", "skipped_steps"]),
    listeners=(events.after_update.calls(_count),),
)
_SKIPS = Field(PATCH.id, _Skips, _Skips.close)
