"""The kinds of ZeRO-3 whose gathers and reductions a rank cannot serve, or has never been seen to."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .....errors import GradfixError
from .....views.wrappers import only_infers, uses_deepcompile, uses_mics, wrapper_of
from .....views.zero import uses_muon
from . import PATCH

_QUANTIZED = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients")


def refuse_unsupported(engine: Any) -> None:
    optimizer, params, zero = engine.optimizer, list(engine.module.parameters()), engine._config.zero_config
    wrapper = wrapper_of(optimizer)
    features = {
        "hpZ (zero_hpz_partition_size)": any(param.ds_zero_param_process_group is not None for param in params),
        "MiCS (mics_shard_size)": uses_mics(engine),
        **{name: getattr(zero, name, False) for name in _QUANTIZED},
        "offload to NVMe": any(param.nvme_swapper for param in params) or getattr(optimizer, "swap_optimizer", False),
        "parameters that are sharded over only some ranks, as with tensor or expert parallelism": any(
            dist.get_world_size(param.ds_process_group) < dist.get_world_size() for param in params
        ),
        wrapper.own_schedule(): wrapper.own_schedule(),
        "the Muon optimizer": wrapper.wraps and uses_muon(optimizer),
        "DeepCompile": uses_deepcompile(engine),
        "the hybrid engine": hasattr(engine._config, "hybrid_engine") and engine._config.hybrid_engine.enabled,
        type(optimizer).__name__: not (wrapper.is_exact() or only_infers(engine)),
    }
    if found := [name for name, is_used in features.items() if is_used]:
        raise GradfixError(
            f"{PATCH.id} does not support {found[0]}. Do without that, or take the patch out of `enable` and "
            "DS_GRADFIX_ENABLE, and run the same modules on every rank."
        )
