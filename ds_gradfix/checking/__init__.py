"""Tell whether a job's gradients are right: what autograd produced must be what the optimizer consumes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .options import from_mapping

if TYPE_CHECKING:
    from .session import Check


def check(
    model: Any, optimizer: Any = None, *, steps: int = 3, every: int | None = None, raise_on_mismatch: bool = False
) -> Check:
    """Judge the next `steps` optimizer steps and, with `every`, one step in so many after those. Call it on all ranks.

    `model` is a DeepSpeed engine, or a rank's Megatron-Core chunks together with their `optimizer`. The check changes
    no bit, and works with the patches on or off. If one is already running on `model`, that one is returned.
    With `raise_on_mismatch`, all ranks raise `MismatchError`, before the wrong update where that is possible.
    """
    options = from_mapping({"steps": steps, "every": every, "raise": raise_on_mismatch}, "check()")
    from .start import start

    return start(model, optimizer, options)
