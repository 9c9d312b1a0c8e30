"""Sum an expert's gradients among the ranks that hold the same shard of it, also without expert parallelism."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.megatron import ModelConfig
from .. import seams
from ..distributed import before_ddp
from ..experts import expect_expert_groups, expert_shards, in_expert_groups

if TYPE_CHECKING:
    from torch import nn

_BUILD_LINEAR = Target("megatron.core.tensor_parallel.layers:RowParallelLinear.__init__")


def _probe() -> None:
    expect_expert_groups()
    if "expert_tensor_parallel_size" in _BUILD_LINEAR.words():
        raise NotNeeded("the layers choose their group by expert_tensor_parallel_size too")
    _BUILD_LINEAR.expect(uses=["allreduce", "expert_parallel"])
    seams.BUILD_MOE_LAYER.expect(uses=["experts"])


def _choose_expert_groups(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Building DDP would be too late: from 0.18 the script lays out DDP's buffers by `allreduce` before that."""
    original(layer, *args, **kwargs)
    config: ModelConfig = layer.config
    if expert_shards(config) != config.tensor_model_parallel_size:
        for parameter in layer.experts.parameters():
            if getattr(parameter, "allreduce", False):
                parameter.allreduce = False
                _MOVED.set(parameter, True)


def _report(config: ModelConfig, model: nn.Module) -> None:
    if any(map(_MOVED.get, in_expert_groups(model))):  # frozen experts, as under LoRA, were right
        PATCH.changed_results(on_every_rank=False)


PATCH = Patch(
    id="megatron-expert-groups",
    fault="without expert parallelism, experts that are split unlike other layers are summed over the wrong ranks",
    affected=">=0.10,<0.19.0",
    silent=True,
    changes_numbers="the experts' gradients are now summed among the ranks that hold the same shard",
    # The finalizer and the norm would go on treating these parameters as dense ones.
    requires=("megatron-expert-bias-sum", "megatron-expert-norm"),
    configs=({"experts_split_otherwise": (True,), "expert_parallel": (False,)},),
    probe=_probe,
    handlers=(Handler(seams.BUILD_MOE_LAYER, _choose_expert_groups), before_ddp(_report)),
)
_MOVED = Field(PATCH.id, lambda parameter: False)
