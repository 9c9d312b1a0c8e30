"""What the patches of a load without ZeRO have in common."""

from __future__ import annotations

import warnings
from typing import Any

from ....views.engine import Engine


def loads_bf16_without_zero(engine: Engine) -> bool:
    return engine.bfloat16_enabled() and not engine.zero_optimization() and not engine.load_universal_checkpoint()


def state_with_experts(engine: Engine, folder: str, tag: str) -> Any:
    """The optimizer's, which has a file for each rank of the expert-parallel group."""
    from deepspeed.utils import groups

    rank = groups._get_expert_parallel_rank(groups._get_max_expert_size_name())
    path = engine._get_optimizer_ckpt_name(folder, tag, rank)
    return engine.checkpoint_engine.load(path, map_location="cpu")["optimizer"]


def go_on_from_weights(engine: Engine) -> None:
    engine.optimizer.refresh_fp32_params()
    warnings.warn(
        "this checkpoint holds no optimizer state for bf16 without ZeRO, as DeepSpeed 0.17.6 to 0.18.4 save none "
        "without ds_gradfix: the weights are loaded, but moments and step counts start afresh",
        stacklevel=2,
    )
