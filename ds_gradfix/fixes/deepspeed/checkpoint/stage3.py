"""Make ZeRO-3 load the weights of the checkpoint that was asked for, when it loads no optimizer state."""

from __future__ import annotations

from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from . import seams

_TAG: ContextVar[str | None] = ContextVar("tag", default=None)  # of the load that is running


def _probe() -> None:
    seams.LOAD_MODEL.expect(starts_with=["self", "load_dir", "tag"], takes=["load_optimizer_states"])
    if seams.JOIN_PARTITIONS.name not in seams.LOAD_MODEL.words():
        raise NotNeeded("each rank loads its own partition of the weights")


def _would_load_nothing(engine: Engine, options: dict[str, Any]) -> bool:
    """The model file holds the frozen weights, and an empty tensor for each of the others."""
    if not (options.get("load_module_only") and options.get("load_optimizer_states", True)):
        return False
    has_masters = hasattr(engine.optimizer, "fp32_partitioned_groups_flat")
    is_plain = not (engine.has_moe_layers or engine.load_universal_checkpoint() or options.get("custom_load_fn"))
    return has_masters and is_plain


def _why_not_joined(engine: Any) -> str:
    """What the model has that DeepSpeed's function for joining saved partitions fails on, if anything."""
    if not engine.zero_optimization_partition_weights():
        return ""
    if engine.mp_world_size > 1:
        return "tensor parallelism"
    return "an empty parameter" if any(param.ds_numel == 0 for param in engine.module.parameters()) else ""


def _load_weights(original: Original, engine: Engine, folder: str, tag: str, *args: Any, **kwargs: Any) -> Any:
    options = seams.LOAD_MODEL.by_name(args, kwargs, after=3)
    redirected = _would_load_nothing(engine, options)
    if redirected:
        PATCH.changed_results("load_module_only now loads the trainable weights under ZeRO-3")
        options["load_optimizer_states"] = False
    token = _TAG.set(str(tag))
    try:
        path, client_state = original(engine, folder, tag, **options)
    except (TypeError, ValueError) as error:
        if options.get("load_optimizer_states", True) or not (obstacle := _why_not_joined(engine)):
            raise
        PATCH.acted()
        raise GradfixError(
            f"this ZeRO-3 cannot load only the weights of a model with {obstacle}. Load the optimizer's states too."
        ) from error
    finally:
        _TAG.reset(token)
    if redirected and client_state:
        client_state.pop("optimizer", None)
    return path, client_state


def _join_with_tag(original: Original, folder: str, *args: Any, **kwargs: Any) -> Any:
    tag = _TAG.get()
    if tag is None or args or "tag" in kwargs:
        return original(folder, *args, **kwargs)
    latest = Path(folder, "latest")
    if not latest.is_file():
        PATCH.acted()
    elif latest.read_text().strip() != tag:
        PATCH.changed_results("ZeRO-3 now loads the weights of the tag that was asked for, and not the latest")
    return original(folder, tag=tag, **kwargs)


PATCH = Patch(
    id="zero-stage3-resume",
    fault="without optimizer state, ZeRO-3 loads the latest weights whatever the tag, or none at all",
    affected="<0.19.9",
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="the script calls engine.load_checkpoint with load_module_only=True or load_optimizer_states=False",
    probe=_probe,
    handlers=(Handler(seams.LOAD_MODEL, _load_weights), Handler(seams.JOIN_PARTITIONS, _join_with_tag)),
)
