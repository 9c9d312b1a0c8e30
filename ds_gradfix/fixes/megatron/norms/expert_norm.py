"""Count each expert's parameters in the gradient norm, on whichever tensor-parallel rank they lie."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....registry import NotNeeded, Patch, Target
from ....views.megatron import ModelConfig
from ..distributed import before_ddp
from ..experts import expect_expert_groups, expert_shards, in_expert_groups
from .shards import count_in_norm

if TYPE_CHECKING:
    from torch import nn

_IS_COUNTED = Target("megatron.core.tensor_parallel.layers:param_is_not_tensor_parallel_duplicate")


def _probe() -> None:
    expect_expert_groups()
    if "allreduce" in _IS_COUNTED.words():
        raise NotNeeded("the norm looks for an expert's copies in the experts' own group")
    _IS_COUNTED.expect(uses=["tensor_model_parallel"])


def _mark_experts(config: ModelConfig, model: nn.Module) -> None:
    if config.tensor_model_parallel_size == 1:
        return
    for parameter in in_expert_groups(model):
        has_no_copies = expert_shards(config) == 1 or getattr(parameter, "partition_dim", -1) >= 0
        if has_no_copies and count_in_norm(parameter, 0):
            PATCH.changed_results(on_every_rank=False)


PATCH = Patch(
    id="megatron-expert-norm",
    fault="the gradient norm and so the clipping miss some of the experts on all tensor-parallel ranks but the first",
    affected=">=0.10,<0.19.0",
    silent=True,
    changes_numbers="the gradient norm now counts the experts of every tensor-parallel rank",
    configs=({"experts": (True,), "expert_parallel": (True,), "tensor_parallel": (True,)},),
    only_if="the experts have biases, are built without initialization, or use Transformer Engine's grouped layers",
    probe=_probe,
    handlers=(before_ddp(_mark_experts),),
)
