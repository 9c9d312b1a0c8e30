"""Save and load the optimizer's state of a bf16 job without ZeRO."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine, restores_optimizer
from ....views.wrappers import as_fp16_optimizer
from . import seams
from ._without_zero import go_on_from_weights, loads_bf16_without_zero, state_with_experts


def _probe() -> None:
    seams.LOAD_MODEL.expect(uses=["has_zero_optimizer_state"], starts_with=["self", "load_dir", "tag"])
    operands = seams.LOAD_MODEL.operands()
    if "bfloat16_enabled" not in operands[: operands.index("has_zero_optimizer_state")]:
        raise NotNeeded("ZeRO alone decides whether the optimizer's state is taken to be partitioned")
    seams.SAVE_MODEL.expect(takes=["client_state"])


def _is_unpartitioned(engine: Engine) -> bool:
    return as_fp16_optimizer(engine.optimizer) is not None and loads_bf16_without_zero(engine)


def _skip_partitions(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """0.17.6 looks for partitioned state, which the fp16 wrappers neither have nor can read."""
    return _is_unpartitioned(engine) or original(engine, *args, **kwargs)


def _save_state(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """The state goes under "optimizer", a key that the faulty releases leave empty and later ones fill."""
    if _is_unpartitioned(engine):
        kwargs["client_state"] = {"optimizer": engine.optimizer.state_dict(), **kwargs.get("client_state", {})}
    return original(engine, *args, **kwargs)


def _load_state(original: Original, engine: Engine, folder: str, tag: str, *args: Any, **kwargs: Any) -> Any:
    options = seams.LOAD_MODEL.by_name(args, kwargs, after=3)
    if not _is_unpartitioned(engine) or options.get("load_module_only"):
        return original(engine, folder, tag, **options)
    # Told not to load the optimizer's state, DeepSpeed returns it in `client_state`.
    path, client_state = original(engine, folder, tag, **{**options, "load_optimizer_states": False})
    if path is None:
        return path, client_state
    PATCH.changed_results()
    if not restores_optimizer(options):
        engine.optimizer.refresh_fp32_params()
        return path, client_state
    state = state_with_experts(engine, folder, tag) if engine.has_moe_layers else client_state.get("optimizer")
    client_state.pop("optimizer", None)
    # The script may have saved something of its own under that key.
    if isinstance(state, dict) and "optimizer_state_dict" in state:
        engine.optimizer.load_state_dict(state)
    else:
        go_on_from_weights(engine)
    return path, client_state


PATCH = Patch(
    id="engine-bf16-resume",
    fault="bf16 without ZeRO saves no optimizer state, and after a load goes back to the weights it had before",
    affected=">=0.17.6,<0.18.5",
    silent=True,
    changes_numbers="with bf16 and no ZeRO, training goes on from the weights and moments of a loaded checkpoint",
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the script calls engine.load_checkpoint",
    probe=_probe,
    handlers=(
        Handler(seams.LOAD_PARTITIONS, _skip_partitions),
        Handler(seams.SAVE_MODEL, _save_state),
        Handler(seams.LOAD_MODEL, _load_state),
    ),
)
