"""Refuse Muon on matrices that tensor parallelism has split, since each shard would be orthogonalised alone."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ..engine.seams import ENGINE, INIT
from ..zero.names import names_in
from ._update import is_muon

_MARKS = ("tensor_model_parallel", "model_parallel")


def _probe() -> None:
    if "MUON_OPTIMIZER" not in Target(f"{ENGINE}._configure_basic_optimizer").words():
        raise NotNeeded("it has no Muon")


def _refuse_shards(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if engine.mpu is None or not is_muon(engine.basic_optimizer):
        return
    from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size

    matrices = (param for param in engine.module.parameters() if param.requires_grad and vars(param).get("use_muon"))
    split = [param for param in matrices if any(map(vars(param).get, _MARKS))]
    if split and bwc_tensor_model_parallel_world_size(engine.mpu) > 1:
        PATCH.acted()
        raise GradfixError(
            f"tensor parallelism has split {names_in(engine.module, split)}, and DeepSpeed's Muon would orthogonalise "
            "each shard alone, which is another optimizer. Train without tensor parallelism, or with Adam. To accept "
            f'it, list "{PATCH.id}" under disable.'
        )


PATCH: Patch = Patch(
    id="engine-muon-shards",
    fault="under tensor parallelism, Muon orthogonalises each shard of a matrix alone",
    affected=">=0.17.6",
    silent=True,
    configs=({"optimizer": ("muon",)},),
    only_if="tensor parallelism splits its matrices; the patch then gives an error",
    probe=_probe,
    handlers=(Handler(INIT, _refuse_shards),),
)
