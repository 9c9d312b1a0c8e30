"""A recomputation saves a frozen weight itself, where it saves a detached view of a trainable one.

ZeRO-3 then empties the weight, and gathers it again before its module's backward, as it does without a checkpoint. So
nothing has to be kept: only the checkpoint's comparison of shapes comes at the wrong time.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch.utils.checkpoint import CheckpointError

from .....errors import GradfixError
from .....registry import Original
from .....views.graph import is_in_a_pass
from . import PATCH


def _is_released(saved: Any) -> bool:
    return getattr(saved, "ds_status", ZeroParamStatus.AVAILABLE) != ZeroParamStatus.AVAILABLE


def _with_whole_shape(saved: Any) -> torch.Tensor:
    return saved.new_empty(()).expand(saved.ds_shape) if _is_released(saved) else saved


class _WholeWeights(weakref.WeakKeyDictionary):  # type: ignore[type-arg]
    """A checkpoint's recomputed tensors, of which no weight is empty when backward reads it.

    If the recomputation runs to the end of the very module whose backward has asked for it, that module's weights are
    released after their gather.
    """

    def __getitem__(self, handle: Any) -> torch.Tensor:
        saved = super().__getitem__(handle)
        if not _is_released(saved):
            return saved
        if saved.ds_status == ZeroParamStatus.INFLIGHT:
            raise GradfixError(
                "a checkpoint's backward needs a frozen weight that ZeRO-3 has released, and is prefetching for a "
                "later use. Set stage3_prefetch_bucket_size to 0, or checkpoint with use_reentrant=True."
            )
        saved.all_gather()
        whole = saved.detach()
        saved.partition()
        return whole


def allow_released_weights(original: Original, frame: Any, gid: Any) -> None:
    try:
        original(frame, gid)
        return
    except CheckpointError:
        if not any(map(_is_released, frame.recomputed[gid].values())):
            raise
    describe = frame.metadata_fn
    frame.metadata_fn = describe and (lambda saved: describe(_with_whole_shape(saved)))
    try:
        original(frame, gid)  # any other difference is still an error
    finally:
        frame.metadata_fn = describe
    frame.recomputed[gid] = _WholeWeights(frame.recomputed[gid])
    PATCH.acted()


def count_inputs_once(original: Original, offload: Any, module: torch.nn.Module) -> Any:
    """Backward releases a module when its count of inputs reaches zero, so a recomputation must not add to it."""
    is_counted_again = is_in_a_pass() and vars(module).get("ds_grads_remaining")
    if is_counted_again and any(not param.requires_grad for param in module.parameters(recurse=False)):
        vars(module)["ds_grads_remaining"] = 0
    return original(offload, module)
