"""One handshake for all of Megatron-Core's patches: among data-parallel ranks, and along each pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...peers.handshake import Handshake
from ...peers.job import ranks_of
from ...registry import Field, Handler, Original, Shared, activity
from ...views.cuda import is_capturing
from ...views.megatron import DataParallel, bucket_groups_by_kind, groups_of_schedule, process_groups_of
from .. import MEGATRON
from . import seams

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _catch_up() -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


_HANDSHAKE = Handshake(MEGATRON.name, _catch_up)


def confirm_peers(group: ProcessGroup) -> None:
    """Call it once this rank has waited for something that each peer sends only from its schedule or its DDP model."""
    _HANDSHAKE.confirm(group, met=() if is_capturing() else ranks_of(group))


def await_peers(group: ProcessGroup) -> None:
    """For ranks that may not have heard from one another yet."""
    _HANDSHAKE.confirm(group)


def _reduced_over(model: DataParallel) -> list[ProcessGroup]:
    return [group for kind in bucket_groups_by_kind(model) for group in process_groups_of(kind[0])]


def _post_to_stages(original: Original, *args: Any, **options: Any) -> Any:
    for group in groups_of_schedule(options):
        _HANDSHAKE.post(group)
    return original(*args, **options)


def _post_to_replicas(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    for group in _reduced_over(model):
        _HANDSHAKE.post(group)


def _confirm_replicas(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if not _CONFIRMED.of(model):
        for group in _reduced_over(model):
            confirm_peers(group)
        _CONFIRMED.set(model, True)
        activity.note_first_step(model)
    return result


PEERS = Shared(
    id="megatron-peers",
    handlers=(
        Handler(seams.PLAIN_SCHEDULE, _post_to_stages),
        Handler(seams.INTERLEAVED_SCHEDULE, _post_to_stages),
        Handler(seams.BUILD_DDP, _post_to_replicas),
        Handler(seams.FINISH_SYNC, _confirm_replicas),
    ),
)
_CONFIRMED = Field(PEERS.id, lambda model: False)
