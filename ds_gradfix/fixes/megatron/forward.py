"""What the patches of the schedule's forward step have in common."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

from ...registry import Handler, Seam
from . import seams


def loss_step() -> Seam:
    """The function that divides the loss, and sets the scales of those that a model attaches to its activations."""
    return seams.FINISH_FORWARD if seams.FINISH_FORWARD.exists() else seams.FORWARD_STEP


def around_loss_step(handle: Callable[..., Any]) -> tuple[Handler, ...]:
    """`handle` gets the seam, and then what every handler gets."""
    return tuple(
        Handler(seam, partial(handle, seam), needed=partial(_is_loss_step, seam))
        for seam in (seams.FORWARD_STEP, seams.FINISH_FORWARD)
    )


def _is_loss_step(seam: Seam) -> bool:
    return seam is loss_step()


def changing_the_loss(arguments: dict[str, Any], change: Callable[[Sequence[Any]], Any]) -> dict[str, Any]:
    """The step's arguments, with what the script's loss function returns passed through `change`."""
    if arguments.get("collect_non_loss_data"):
        return arguments

    def changed(loss_function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda output: change(loss_function(output))

    def forward(*inputs: Any) -> Any:
        output, loss_function = arguments["forward_step_func"](*inputs)
        return output, changed(loss_function)

    if "loss_func" in arguments:
        return {**arguments, "loss_func": changed(arguments["loss_func"])}
    return {**arguments, "forward_step_func": forward}
