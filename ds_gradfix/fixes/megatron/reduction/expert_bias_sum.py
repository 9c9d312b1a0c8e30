"""Keep an expert's bias out of the sum that sequence parallelism takes over the tensor-parallel ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....registry import Patch
from ....views.megatron import ModelConfig
from ..distributed import before_ddp
from ..experts import expect_expert_groups, expert_shards, in_expert_groups

if TYPE_CHECKING:
    from torch import nn


def _unmark_biases(config: ModelConfig, model: nn.Module) -> None:
    """An unsplit expert's gradient is complete after DDP's reduction. The other ranks hold copies, or other experts."""
    if config.tensor_model_parallel_size == 1 or expert_shards(config) != 1:
        return
    for parameter in in_expert_groups(model):
        if getattr(parameter, "sequence_parallel", False):
            parameter.sequence_parallel = False
            PATCH.changed_results(on_every_rank=False)


PATCH = Patch(
    id="megatron-expert-bias-sum",
    fault="under sequence parallelism, the gradient of an expert's output bias is added to another expert's",
    affected=">=0.10",
    silent=True,
    changes_numbers="the output bias of each expert now gets its own gradient alone",
    configs=({"experts_split_otherwise": (True,), "tensor_parallel": (True,), "linear_bias": (True,)},),
    only_if="expert_tensor_parallel_size is 1, and the experts are not Transformer Engine's grouped layers",
    probe=expect_expert_groups,
    handlers=(before_ddp(_unmark_biases),),
)
