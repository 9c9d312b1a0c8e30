"""Split logits that the output layer has gathered, before they go into a loss that expects one rank's shard."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch
from .. import seams
from ..features import expect_module


def _probe() -> None:
    expect_module("models.common.language_module")
    seams.LANGUAGE_LOSS.expect(
        starts_with=["self", "labels", "logits"], lacks=["parallel_output", "scatter_to_tensor_model_parallel_region"]
    )


def _is_split(model: Any) -> bool:
    return model.config.tensor_model_parallel_size > 1


def _split_again(original: Original, model: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import tensor_parallel

    layer: Any = getattr(model, "output_layer", None)
    if logits.shape[-1] == getattr(layer, "output_size", None) != getattr(layer, "output_size_per_partition", None):
        PATCH.changed_results(on_every_rank=False)
        group = [layer.tp_group] if hasattr(layer, "tp_group") else []
        logits = tensor_parallel.scatter_to_tensor_model_parallel_region(logits, *group)
    return original(model, labels, logits, *args, **kwargs)


PATCH = Patch(
    id="megatron-gathered-logits",
    fault="logits that were gathered over the tensor-parallel ranks go into a loss that takes them for a shard",
    silent=True,
    changes_numbers="the loss of gathered logits counts each word of the vocabulary once",
    configs=({"tensor_parallel": (True,)},),
    only_if="the model is given labels, with parallel_output off or runtime_gather_output on",
    probe=_probe,
    handlers=(Handler(seams.LANGUAGE_LOSS, _split_again, concerns=_is_split),),
)
