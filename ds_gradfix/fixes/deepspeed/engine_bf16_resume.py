"""Keep the weights that a bf16 job without ZeRO has loaded from a checkpoint."""

from __future__ import annotations

import warnings
from typing import Any, Callable

from ...registry import Edits, Patch


def _refresh_masters(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    path, client_state = original(engine, *args, **kwargs)
    optimizer = engine.optimizer
    refresh = getattr(optimizer, "refresh_fp32_params", None) or getattr(optimizer, "_restore_from_bit16_weights", None)
    if path is None or refresh is None or engine.zero_optimization() or not engine.bfloat16_enabled():
        return path, client_state
    if client_state.get("optimizer") is None:  # it is handed back only if it was loaded
        refresh()
        warnings.warn(
            "this DeepSpeed release restores no optimizer state for bf16 without ZeRO: the weights are loaded, "
            "but moments and step counts start afresh. Use ZeRO stage 1, or DeepSpeed 0.18.5 or later",
            stacklevel=3,
        )
    return path, client_state


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect
    from ._fp16_wrappers import WRAPPERS

    def skip_partitions(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        """0.17.6 looks for partitioned state, which these wrappers neither have nor can read."""
        unpartitioned = isinstance(engine.optimizer, WRAPPERS) and not engine.zero_optimization()
        return unpartitioned or original(engine, *args, **kwargs)

    expect(DeepSpeedEngine, "load_checkpoint", uses=["_load_checkpoint", "_load_zero_checkpoint"])
    edits.wrap(DeepSpeedEngine, "_load_zero_checkpoint", skip_partitions)
    edits.wrap(DeepSpeedEngine, "load_checkpoint", _refresh_masters)


PATCH = Patch(
    id="engine-bf16-resume",
    fault="bf16 without ZeRO loads a checkpoint's weights, and at the next step goes back to those it had before",
    affected=">=0.17.6,<0.18.5",
    fixed_in="0.18.5",
    install=install,
    silent=True,
    changes_numbers="with bf16 and no ZeRO, training goes on from the weights of a loaded checkpoint",
    configs=({"precision": ("bf16",), "zero_stage": (0,)},),
    only_if="the script calls engine.load_checkpoint",
)
