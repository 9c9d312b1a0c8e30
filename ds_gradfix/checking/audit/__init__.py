"""Watch a model's first training steps, and name the parameters that are not being trained."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import SettingsError

if TYPE_CHECKING:
    from .watch import Audit


def audit(model: Any, steps: int = 3) -> Audit:
    """Log the trainable parameters that get no gradient, only zeros or a non-finite one in the next `steps` steps.

    `model` is a module, a list of a rank's model chunks, or a DeepSpeed engine. The audit changes no gradient, talks to
    no other rank, and removes its hooks when it ends. If one is already running on `model`, that one is returned.
    """
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
        raise SettingsError(f"'steps' of audit() must be a positive integer, not {steps!r:.80}")
    from .watch import start

    return start(model, steps)
