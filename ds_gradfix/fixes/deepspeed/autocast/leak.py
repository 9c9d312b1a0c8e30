"""Keep one engine's `torch_autocast` from the ZeRO optimizers of the others."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ....views.zero import AnyZero
from .._overrides import overriding
from . import seams


def _probe() -> None:
    if "torch_autocast_enabled" in seams.BUCKET_DTYPE.words():
        raise NotNeeded("each optimizer knows whether its own engine uses torch_autocast")
    seams.BUCKET_DTYPE.expect(uses=["is_autocast_initialized", "communication_data_type"])


def _build_by_own_config(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.runtime import torch_autocast

    if engine.torch_autocast_enabled() or not torch_autocast.TORCH_AUTOCAST_INITIALIZED:
        return original(engine, *args, **kwargs)
    PATCH.acted()
    with overriding(torch_autocast, TORCH_AUTOCAST_INITIALIZED=False):
        return original(engine, *args, **kwargs)


def _keep_own_dtype(original: Original, optimizer: AnyZero) -> Original:
    """An optimizer that was built without autocast has no bucket for any other dtype."""
    from deepspeed.runtime import torch_autocast

    if hasattr(optimizer, "ipg_buckets"):
        is_plain = set(optimizer.ipg_buckets) == {optimizer.communication_data_type}
    else:  # the optimizer is still being built
        is_plain = not torch_autocast.TORCH_AUTOCAST_INITIALIZED
    return (lambda optimizer, param: optimizer.communication_data_type) if is_plain else original


PATCH = Patch(
    id="zero-autocast-leak",
    fault="one engine's torch_autocast gives the ZeRO optimizers of all others its GradScaler and its bucket dtypes",
    affected=">=0.17.2,<0.20.3",
    silent=True,
    configs=({"zero_stage": (1, 2, 3)}, {"autocast": ("fp16", "bf16")}),
    only_if="the process has an engine with torch_autocast and a ZeRO engine without",
    probe=_probe,
    handlers=(
        Handler(seams.BUILD_ZERO, _build_by_own_config),
        Handler(seams.BUCKET_DTYPE, _keep_own_dtype, per_object=True),
    ),
)
