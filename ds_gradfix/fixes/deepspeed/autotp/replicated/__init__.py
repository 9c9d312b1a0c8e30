"""Sum over the tensor-parallel ranks the gradient of a replicated weight that sees only its own rank's shard."""

from __future__ import annotations

from .....registry import Handler, NotNeeded, Patch, Target, lazy_module
from ...engine.seams import INIT

_LAYERS = "deepspeed.module_inject.layers"


def _probe() -> None:
    if not Target(f"{_LAYERS}:ColumnParallel.backward").exists():
        raise NotNeeded("AutoTP cannot train")
    Target(f"{_LAYERS}:LinearLayer.forward").expect(uses=["ColumnParallel", "mp_group"])
    Target(f"{_LAYERS}:LinearAllreduce.forward").expect(uses=["RowParallel", "mp_group"])


PATCH = Patch(
    id="engine-autotp-replicated",
    fault="AutoTP does not sum the gradient of a replicated weight inside a sharded block, such as Qwen3's q_norm",
    affected=">=0.16.4",
    silent=True,
    changes_numbers="what is replicated inside a sharded block now gets the gradient of all shards, not of one",
    configs=({"autotp": (True,)},),
    only_if="a per-head norm, or a key that all heads share, lies between sharded layers, and no tp_plan names it",
    protocol=2,
    probe=_probe,
    handlers=(Handler(INIT, lazy_module(f"{__name__}.blocks").watch_blocks),),
)
