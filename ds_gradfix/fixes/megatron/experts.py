"""What the patches of the experts' parameters have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...registry import NotNeeded, Target
from ...views.megatron import ModelConfig
from .distributed import expect_ddp
from .features import expect_module

if TYPE_CHECKING:
    from torch import nn

_CHECK_CONFIG = Target("megatron.core.model_parallel_config:ModelParallelConfig.__post_init__")


def expect_expert_groups() -> None:
    expect_module("transformer.moe.moe_layer")
    expect_ddp()
    if "expert_tensor_parallel_size" not in _CHECK_CONFIG.words():
        raise NotNeeded("experts are always split as the other layers are")


def expert_shards(config: ModelConfig) -> int:
    """Into how many parts each expert is split. The config's number is stale if a trainer edited the config late."""
    from megatron.core import parallel_state

    stated = getattr(config, "expert_tensor_parallel_size", None)
    if stated is None or (
        parallel_state.model_parallel_is_initialized()
        and parallel_state.get_expert_tensor_parallel_world_size() != stated
    ):
        return config.tensor_model_parallel_size
    return int(stated)


def in_expert_groups(model: nn.Module) -> list[Any]:
    """The trainable parameters that are reduced among the ranks that hold the same experts."""
    return [each for each in model.parameters() if each.requires_grad and not getattr(each, "allreduce", True)]
