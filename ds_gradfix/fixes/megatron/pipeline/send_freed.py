"""Keep a stage's output allocated until its asynchronous send has read it."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Unrecognised
from ....views.megatron import ModelConfig
from .. import seams


def _probe() -> None:
    operands = seams.INTERLEAVED_SCHEDULE.operands()
    after_the_test = (
        operands[at : at + 5] for at, name in enumerate(operands) if name == "deallocate_pipeline_outputs"
    )
    if any("send_next_wait_handle" in names and "wait" in names for names in after_the_test):
        raise NotNeeded("the schedule waits for the send before it frees the output")
    if seams.COMMUNICATE.exists():
        seams.COMMUNICATE.expect(takes=["tensor_send_next", "wait_on_reqs", "config"])
    elif seams.COMMUNICATOR_COMMUNICATE.exists():
        seams.COMMUNICATOR_COMMUNICATE.expect(takes=["tensor_send_next", "wait_on_reqs"], uses=["config"])
    else:
        raise Unrecognised("there is no _communicate")


def _send_an_alias(original: Original, *communicator: Any, **options: Any) -> Any:
    """The schedule frees the output by replacing its `.data`. An alias in the send request keeps the memory alive."""
    if not options.get("wait_on_reqs", True) and options["tensor_send_next"] is not None:
        config: ModelConfig = communicator[0].config if communicator else options["config"]
        if config.deallocate_pipeline_outputs:
            options["tensor_send_next"] = options["tensor_send_next"].detach()
            PATCH.acted()
    return original(*communicator, **options)


PATCH = Patch(
    id="megatron-send-freed",
    fault="an interleaved stage frees its output during the send, and the next stage can receive garbage",
    affected="<0.18.0",
    silent=True,
    configs=({"interleaved": (True,), "overlap_p2p": (True,)},),
    probe=_probe,
    handlers=(Handler(seams.COMMUNICATE, _send_an_alias), Handler(seams.COMMUNICATOR_COMMUNICATE, _send_an_alias)),
)
