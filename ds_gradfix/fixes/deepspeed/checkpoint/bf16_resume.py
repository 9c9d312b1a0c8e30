"""Keep the weights that a bf16 job without ZeRO has loaded from a checkpoint."""

from __future__ import annotations

import warnings
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.optimizers import as_fp16_wrapper
from ..engine.seams import ENGINE
from . import seams


def _probe() -> None:
    load = Target(f"{ENGINE}._load_checkpoint")
    load.expect(uses=["has_zero_optimizer_state"])
    operands = load.operands()
    if "bfloat16_enabled" not in operands[: operands.index("has_zero_optimizer_state")]:
        raise NotNeeded("ZeRO alone decides whether the optimizer's state is taken to be partitioned")
    seams.LOAD.expect(uses=["_load_checkpoint", "_load_zero_checkpoint"])


def _skip_partitions(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """0.17.6 looks for partitioned state, which these wrappers neither have nor can read."""
    unpartitioned = as_fp16_wrapper(engine.optimizer) is not None and not engine.zero_optimization()
    return unpartitioned or original(engine, *args, **kwargs)


def _refresh_masters(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    path, client_state = original(engine, *args, **kwargs)
    optimizer = engine.optimizer
    refresh = getattr(optimizer, "refresh_fp32_params", None) or getattr(optimizer, "_restore_from_bit16_weights", None)
    if path is None or refresh is None or engine.zero_optimization() or not engine.bfloat16_enabled():
        return path, client_state
    if client_state.get("optimizer") is None:  # it is handed back only if it was loaded
        refresh()
        PATCH.changed_results()
        warnings.warn(
            "this DeepSpeed release restores no optimizer state for bf16 without ZeRO: the weights are loaded, "
            "but moments and step counts start afresh. Use ZeRO stage 1, or DeepSpeed 0.18.5 or later",
            stacklevel=3,
        )
    return path, client_state


PATCH = Patch(
    id="engine-bf16-resume",
    fault="bf16 without ZeRO loads a checkpoint's weights, and at the next step goes back to those it had before",
    affected=">=0.17.6,<0.18.5",
    fixed_in="0.18.5",
    silent=True,
    changes_numbers="with bf16 and no ZeRO, training goes on from the weights of a loaded checkpoint",
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the script calls engine.load_checkpoint",
    probe=_probe,
    handlers=(Handler(seams.LOAD_PARTITIONS, _skip_partitions), Handler(seams.LOAD, _refresh_masters)),
)
