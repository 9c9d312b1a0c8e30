"""Count every shard of a weight in the gradient norm, also when the model was built without initialization."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ....registry import NotNeeded, Patch, Target
from ....views.megatron import ModelConfig
from ..distributed import before_ddp, expect_ddp
from .shards import count_in_norm

if TYPE_CHECKING:
    from torch import nn

_LAYERS = "megatron.core.tensor_parallel.layers"
# For each layer: the dimension that is split, and the attribute with its whole size.
_SPLITS = {
    "ColumnParallelLinear": (0, "output_size"),
    "RowParallelLinear": (1, "input_size"),
    "VocabParallelEmbedding": (0, "num_embeddings"),
}


def _probe() -> None:
    expect_ddp()
    build = Target(f"{_LAYERS}:RowParallelLinear.__init__")
    if "set_tensor_model_parallel_attributes" in build.words():
        raise NotNeeded("the layers mark their weights without initializing them")
    build.expect(uses=["perform_initialization", "input_size"])


def _mark_shards(config: ModelConfig, model: nn.Module) -> None:
    layers = importlib.import_module(_LAYERS)
    for name, (dimension, size) in _SPLITS.items():
        module: Any
        for module in (each for each in model.modules() if isinstance(each, getattr(layers, name))):
            weight = getattr(module, "weight", None)
            is_split = weight is not None and weight.dim() == 2 and weight.shape[dimension] < getattr(module, size)
            if is_split and count_in_norm(module.weight, dimension):
                PATCH.changed_results(on_every_rank=False)


PATCH = Patch(
    id="megatron-uninitialized-norm",
    fault="without perform_initialization, the gradient norm and so the clipping miss all shards but the first",
    affected="<0.18.0",
    silent=True,
    changes_numbers="the gradient norm now counts every tensor-parallel shard, so clipping sets in earlier",
    configs=({"initializes": (False,), "tensor_parallel": (True,)},),
    probe=_probe,
    handlers=(before_ddp(_mark_shards),),
)
