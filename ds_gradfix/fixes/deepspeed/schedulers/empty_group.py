"""When DeepSpeed drops an optimizer's empty groups, drop their entries from the schedulers that were built before."""

from __future__ import annotations

import gc
from typing import Any, NamedTuple

from ....registry import Field, Handler, Original, Patch
from ....views.engine import Engine
from ..checkpoint.seams import LOAD
from ..engine.seams import CONFIGURE_OPTIMIZER

_COUNTERS = ("last_epoch", "last_batch_iteration")  # of torch's schedulers, and of DeepSpeed's
_NOT_BY_GROUP = ("_schedulers", "_milestones", "milestones", "_schedule_phases")


def _probe() -> None:
    CONFIGURE_OPTIMIZER.expect(starts_with=["self", "client_optimizer", "model_parameters"], uses=["param_groups"])


class _Dropped(NamedTuple):
    is_kept: list[bool]  # for each of the groups that there were
    schedulers: list[dict[str, Any]]  # the attributes of each

    def shorten_lists(self) -> None:
        for attributes in self.schedulers:
            for name, value in attributes.items():
                if isinstance(value, list) and len(value) == len(self.is_kept) and name not in _NOT_BY_GROUP:
                    attributes[name] = [item for item, is_kept in zip(value, self.is_kept) if is_kept]


def _schedulers_of(optimizer: Any) -> list[dict[str, Any]]:
    """Scripts and trainers often step a scheduler themselves, so the engine may never hear of it."""
    holders = (each if type(each) is dict else getattr(each, "__dict__", {}) for each in gc.get_referrers(optimizer))
    return [each for each in holders if each.get("optimizer") is optimizer and each.keys() & _COUNTERS]


def _follow_the_drop(original: Original, engine: Engine, client_optimizer: Any, model_parameters: Any) -> Any:
    is_kept = [bool(group["params"]) for group in getattr(client_optimizer, "param_groups", ())]
    result = original(engine, client_optimizer, model_parameters)
    is_dropped = not all(is_kept) and len(client_optimizer.param_groups) == sum(is_kept)
    if is_dropped and (schedulers := _schedulers_of(client_optimizer)):
        _DROPPED.set(engine, _Dropped(is_kept, schedulers)).shorten_lists()
        PATCH.acted() if all(is_kept[: sum(is_kept)]) else PATCH.changed_results(on_every_rank=False)
    return result


def _shorten_loaded_lists(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint that was saved without the patch has the long ones."""
    result = original(engine, *args, **kwargs)
    _DROPPED.of(engine).shorten_lists()
    return result


PATCH = Patch(
    id="engine-empty-group",
    fault="an empty parameter group is dropped behind the scheduler's back, so it crashes or sets other groups' rates",
    silent=True,
    changes_numbers="each parameter group follows its own schedule, and not that of an empty group before it",
    only_if="the optimizer has a group without parameters, as with LoRA, and its scheduler was built before initialize",
    probe=_probe,
    handlers=(Handler(CONFIGURE_OPTIMIZER, _follow_the_drop), Handler(LOAD, _shorten_loaded_lists)),
)
_DROPPED = Field(PATCH.id, lambda engine: _Dropped([], []))
