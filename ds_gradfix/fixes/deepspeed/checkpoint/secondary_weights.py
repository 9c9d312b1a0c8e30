"""Drop the second, node-local copy that hpZ keeps of a weight, when the weight is loaded or written."""

from __future__ import annotations

from typing import Any, Iterable

from ....registry import Handler, Original, Patch, Target
from ....views.engine import Engine
from ..stage3.seams import OPTIMIZER
from . import seams


def _probe() -> None:
    seams.PARTITION.expect(
        starts_with=["self", "param_list", "force", "has_been_updated"], uses=["_partition_param_sec"]
    )
    seams.LOAD_MODEL.expect(lacks=["ds_secondary_tensor"])


def _ignores_updates() -> bool:
    """The change that made `_partition` refresh the copy also added this call, which is easier to detect."""
    return "invalidate_secondary_tensor" not in Target(f"{OPTIMIZER}.checkpoint_event_epilogue").words()


def _drop_copies(params: Iterable[Any]) -> list[Any]:
    """Returns the parameters that had a copy. Their next gather reads the partitions themselves."""
    copied = [param for param in params if getattr(param, "ds_secondary_tensor", None) is not None]
    for param in copied:
        param.ds_secondary_tensor = None
    return copied


def _drop_after_load(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    result = original(engine, *args, **kwargs)
    if _drop_copies(engine.module.parameters()):
        PATCH.acted()  # whether the load changed any value is not known
    return result


def _drop_if_updated(original: Original, init: Any, param_list: Any, *args: Any, **kwargs: Any) -> Any:
    has_been_updated = args[1] if len(args) > 1 else kwargs.get("has_been_updated")
    if has_been_updated and _drop_copies(param_list):
        PATCH.acted()
    return original(init, param_list, *args, **kwargs)


PATCH = Patch(
    id="zero-stage3-secondary-weights",
    fault="with zero_hpz_partition_size, the model computes with the weights that it had before a load",
    silent=True,
    configs=({"zero_stage": (3,), "hpz": (True,)},),
    only_if="the script loads weights; from 0.18.3, only if it loads a checkpoint with frozen weights",
    probe=_probe,
    handlers=(
        Handler(seams.LOAD_MODEL, _drop_after_load),
        Handler(
            seams.PARTITION,
            _drop_if_updated,
            needed=_ignores_updates,
            concerns=lambda init: init.zero_param_process_group is not None,
        ),
    ),
)
