"""Give a torch scheduler that the config names the optimizer itself, and not DeepSpeed's wrapper around it."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.wrappers import wrapper_of
from ..engine.seams import NAME_SCHEDULER


def _probe() -> None:
    if "get_torch_optimizer" in NAME_SCHEDULER.words():
        raise NotNeeded("the scheduler already gets the inner optimizer")
    NAME_SCHEDULER.expect(starts_with=["self", "optimizer"], uses=["lr_schedules", "lr_scheduler"])


def _unwrap(original: Original, engine: Any, optimizer: Any) -> Any:
    from deepspeed.runtime import lr_schedules

    name, wrapper = engine.scheduler_name(), wrapper_of(optimizer)
    if name is None or hasattr(lr_schedules, name) or not wrapper.wraps:
        return original(engine, optimizer)
    PATCH.acted()
    return original(engine, wrapper.inner())


PATCH = Patch(
    id="engine-named-scheduler",
    fault="a torch scheduler that the config names refuses the wrapper of ZeRO or of half precision",
    affected="<0.20.4",
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}),
    only_if="the config's scheduler is one of torch.optim.lr_scheduler",
    probe=_probe,
    handlers=(Handler(NAME_SCHEDULER, _unwrap),),
)
