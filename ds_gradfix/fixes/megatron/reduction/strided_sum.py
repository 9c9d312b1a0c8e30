"""Return the sum over the tensor-parallel ranks, and not this rank's own part, for a tensor that is not contiguous."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch
from .. import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.SUM_OVER_SHARDS.expect(starts_with=["input_"], uses=["all_reduce"])
    operands = seams.SUM_OVER_SHARDS.operands()
    if "contiguous" not in operands[operands.index("all_reduce") :]:
        raise NotNeeded("_reduce returns the tensor that it has summed")


def _sum_a_dense_copy(original: Original, input_: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not input_.is_contiguous() and _ranks_in(*args, **kwargs) > 1:
        input_ = input_.contiguous()
        PATCH.changed_results(on_every_rank=False)
    return original(input_, *args, **kwargs)


def _ranks_in(group: Any = None, *args: Any, **kwargs: Any) -> int:
    """Up to 0.12 the function takes no group."""
    state = importlib.import_module("megatron.core.parallel_state")
    return int(state.get_tensor_model_parallel_world_size() if group is None else group.size())


PATCH = Patch(
    id="megatron-strided-sum",
    fault="a tensor or gradient that is not contiguous is not summed over the tensor-parallel ranks",
    affected="<0.19.0",
    silent=True,
    changes_numbers="a tensor that is not contiguous is now summed over the tensor-parallel ranks",
    configs=({"tensor_parallel": (True,)}, {"experts_split_otherwise": (True,)}),
    only_if="a layer of your own transposes or slices a tensor at the edge of a tensor-parallel region",
    probe=_probe,
    handlers=(Handler(seams.SUM_OVER_SHARDS, _sum_a_dense_copy),),
)
