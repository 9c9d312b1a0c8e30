"""Dispatch tokens without Tutel where tensor-parallel ranks share them out."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from .._overrides import overriding
from . import seams


def _probe() -> None:
    seams.LAYER.expect(uses=["use_tutel", "encode", "drop_tokens"])
    operands = seams.LAYER.operands()
    if "view" in operands[operands.index("encode") : operands.index("drop_tokens")]:
        raise NotNeeded("Tutel's buffer gets a dimension for the experts before it is shared out")


def _dispatch_by_einsum(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.utils import groups
    from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size

    # Sliced experts gather the buffer again along the same dimension, so for them the wrong cut does no harm.
    if bwc_tensor_model_parallel_world_size(groups.mpu) == 1 or groups._get_expert_model_parallel_world_size() > 1:
        return original(layer, *args, **kwargs)
    PATCH.changed_results()
    with overriding(layer, use_tutel=False):
        return original(layer, *args, **kwargs)


PATCH = Patch(
    id="engine-expert-tutel",
    fault="with Tutel and tensor parallelism, experts get pieces of several tokens' features for one token",
    affected="<0.19.4",
    silent=True,
    changes_numbers="under tensor parallelism, tokens are dispatched without Tutel, whose buffer was cut wrongly",
    only_if="a deepspeed.moe layer has use_tutel=True under tensor parallelism, and its experts are not sliced",
    probe=_probe,
    handlers=(Handler(seams.LAYER, _dispatch_by_einsum, concerns=lambda layer: layer.use_tutel),),
)
