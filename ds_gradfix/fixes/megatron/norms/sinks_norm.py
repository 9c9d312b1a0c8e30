"""Count the learnable attention sinks of every tensor-parallel rank in the gradient norm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....registry import NotNeeded, Patch, Target
from ....views.megatron import ModelConfig
from ..distributed import before_ddp, expect_ddp
from .shards import count_in_norm

if TYPE_CHECKING:
    from torch import nn

_BUILD_ATTENTION = Target("megatron.core.transformer.dot_product_attention:DotProductAttention.__init__")


def _probe() -> None:
    expect_ddp()
    words = _BUILD_ATTENTION.words()
    if "softmax_offset" not in words:
        raise NotNeeded("attention has no learnable sinks")
    if not words.isdisjoint({"set_tensor_model_parallel_attributes", "tensor_model_parallel"}):
        raise NotNeeded("attention marks its sinks as shards")


def _mark_sinks(config: ModelConfig, model: nn.Module) -> None:
    for module in model.modules():
        sinks = module._parameters.get("softmax_offset")
        is_split = sinks is not None and sinks.numel() < getattr(module, "config", config).num_attention_heads
        if is_split and count_in_norm(sinks, 0):
            PATCH.changed_results(on_every_rank=False)


PATCH = Patch(
    id="megatron-sinks-norm",
    fault="the gradient norm and so the clipping miss the attention sinks of all tensor-parallel ranks but the first",
    affected=">=0.15,<0.21.0",
    silent=True,
    changes_numbers="the gradient norm now counts the attention sinks of every tensor-parallel rank",
    configs=({"attention_sinks": (True,), "tensor_parallel": (True,)},),
    probe=_probe,
    handlers=(before_ddp(_mark_sinks),),
)
