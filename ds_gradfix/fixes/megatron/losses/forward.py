"""What the patches of the schedule's forward step have in common."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

from ....registry import Handler, Original, Seam
from .. import seams


def loss_step() -> Seam:
    """The function that divides the main loss, and scales the losses that a model attaches to its activations."""
    return seams.FINISH_FORWARD if seams.FINISH_FORWARD.exists() else seams.FORWARD_STEP


def around_loss_step(handle: Callable[..., Any]) -> tuple[Handler, ...]:
    """Handlers for this release's `loss_step`. They call `handle(seam, original, *args, **kwargs)`."""
    return tuple(
        Handler(seam, partial(handle, seam), needed=partial(_is_loss_step, seam))
        for seam in (seams.FORWARD_STEP, seams.FINISH_FORWARD)
    )


def _is_loss_step(seam: Seam) -> bool:
    return seam is loss_step()


def changing_the_loss(seam: Seam, change: Callable[[Sequence[Any]], Any], original: Original) -> Original:
    """The step, with what the script's loss function returns passed through `change`."""

    def changed(loss_function: Any) -> Any:
        return loss_function and (lambda output: change(loss_function(output)))

    def forward(step_function: Callable[..., Any], *inputs: Any) -> Any:
        output, loss_function = step_function(*inputs)
        return output, changed(loss_function)

    def step(*args: Any, **kwargs: Any) -> Any:
        arguments = seam.by_name(args, kwargs)
        if arguments.get("collect_non_loss_data"):
            return original(*args, **kwargs)
        if "loss_func" in arguments:
            arguments["loss_func"] = changed(arguments["loss_func"])
        else:
            arguments["forward_step_func"] = partial(forward, arguments["forward_step_func"])
        return original(*list(arguments.values())[: len(args)], **{name: arguments[name] for name in kwargs})

    return step
