"""The kinds of ZeRO-3 whose gathers and reductions a rank cannot serve, or has never been seen to."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from .....errors import GradfixError
from .....views.engine import is_enabled
from .....views.zero import is_zenflow, uses_muon
from . import PATCH

_QUANTIZED = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients")


def refuse_unsupported(engine: Any) -> None:
    optimizer, params, zero = engine.optimizer, list(engine.module.parameters()), engine._config.zero_config
    trains = isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3)
    features = {
        "hpZ (zero_hpz_partition_size)": any(param.ds_zero_param_process_group is not None for param in params),
        "MiCS (mics_shard_size)": getattr(zero, "mics_shard_size", -1) > 0,
        **{name: getattr(zero, name, False) for name in _QUANTIZED},
        "offload to NVMe": any(param.nvme_swapper for param in params) or getattr(optimizer, "swap_optimizer", False),
        "parameters that are sharded over only some ranks, as with tensor or expert parallelism": any(
            dist.get_world_size(param.ds_process_group) < dist.get_world_size() for param in params
        ),
        "ZenFlow": is_zenflow(optimizer),
        "the Muon optimizer": trains and uses_muon(optimizer),
        "DeepCompile": is_enabled(engine, "is_deepcompile_enabled", False),
        "the hybrid engine": engine._config.hybrid_engine.enabled
        if hasattr(engine._config, "hybrid_engine")
        else False,
        type(optimizer).__name__: type(optimizer) not in (DeepSpeedZeroOptimizer_Stage3, DeepSpeedZeRoOffload),
    }
    if found := [name for name, is_used in features.items() if is_used]:
        raise GradfixError(
            f"{PATCH.id} does not support {found[0]}. Do without that, or take the patch out of `enable` and "
            "DS_GRADFIX_ENABLE, and run the same modules on every rank."
        )
