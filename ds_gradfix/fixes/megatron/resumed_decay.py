"""Set the weight decay once the scheduler has loaded its settings for it, and not before."""

from __future__ import annotations

from typing import Any

from ...registry import Handler, NotNeeded, Original, Patch
from .features import expect_module
from .seams import LOAD_SCHEDULER


def _probe() -> None:
    expect_module("optimizer_param_scheduler")
    LOAD_SCHEDULER.expect(uses=["step", "start_wd"])
    if "step" in (names := LOAD_SCHEDULER.operands())[names.index("start_wd") :]:
        raise NotNeeded("the scheduler steps after it has loaded the decay")


def _set_again(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(scheduler, *args, **kwargs)
    before = [group["weight_decay"] for group in scheduler.optimizer.param_groups]
    scheduler.step(0)
    if before != [group["weight_decay"] for group in scheduler.optimizer.param_groups]:
        PATCH.changed_results(on_every_rank=False)
    return result


PATCH = Patch(
    id="megatron-resumed-decay",
    fault="the first step after a resume takes its weight decay from the arguments, and not from the checkpoint",
    silent=True,
    changes_numbers="the first step after a resume has the checkpoint's weight decay",
    only_if="the job resumes with the checkpoint's schedule, and its arguments give another weight decay",
    probe=_probe,
    handlers=(Handler(LOAD_SCHEDULER, _set_again),),
)
