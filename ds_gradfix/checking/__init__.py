"""Tell whether a job's gradients are right: what autograd produced must be what the optimizer consumes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection

from .options import from_mapping

if TYPE_CHECKING:
    from .session import Check


def check(
    model: Any,
    optimizer: Any = None,
    *,
    steps: int = 3,
    every: int | None = None,
    raise_on_mismatch: bool = False,
    accept: Collection[str] = (),
    deep: bool = False,
) -> Check:
    """Judge the next `steps` optimizer steps and, with `every`, one step in so many after those. Call it on all ranks.

    `model` is a DeepSpeed engine, or a rank's Megatron-Core chunks together with their `optimizer`. The check changes
    no bit, and works with the patches on or off. It replaces the default check; one that was asked for is returned.
    With `raise_on_mismatch`, all ranks raise `MismatchError`, before the wrong update where that is possible.
    `accept` lists kinds of mismatch in the loss or the loop that the script means.
    With `deep`, the first step also proves the model's own backward pass, at several times its cost.
    """
    given = {"steps": steps, "every": every, "raise": raise_on_mismatch, "accept": accept, "deep": deep}
    options = from_mapping(given, "check()")
    from .start import start

    return start(model, optimizer, options)
