"""Run a stage's backward pass from all of its outputs, and not from the first alone."""

from __future__ import annotations

from .....registry import Handler, NotNeeded, Patch, lazy_module
from ... import seams
from ...backward import expect_backward_step

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    expect_backward_step()
    operands = seams.BACKWARD_STEP.operands()
    if "backward" in operands and operands[operands.index("backward") + 1 :][:2] != ["output_tensor", 0]:
        raise NotNeeded("backward_step does not start from its first output alone")


PATCH = Patch(
    id="megatron-second-output",
    fault="a pipeline stage that sends several tensors drops the gradients of all but the first",
    silent=True,
    changes_numbers="a stage that sends several tensors now uses the gradient of each",
    configs=({"pipeline_stages": (2, 3)},),
    only_if="the trainer makes a stage send several tensors",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD_STEP, _handlers.from_every_output),),
)
