"""Route the launches of DDP's overlapped reductions through a `Queue` for each model."""

from __future__ import annotations

from typing import Any

import torch

from .....errors import GradfixError
from .....peers.job import Ranks, current_job, ranks_of
from .....registry import Field, Original
from .....views.megatron import BucketGroup, DataParallel, as_list
from . import PATCH
from .queue import Queue, Slot
from .turns import Turns


def _new_queue(model: DataParallel) -> Queue | None:
    if not model.ddp_config.overlap_grad_reduce:
        return None
    queue = Queue(model)
    for group, slot in queue.slots.items():
        _SLOT.set(group, slot)
    replicas = getattr(model, "dp_cp_group", None) or (queue.lanes and queue.lanes[-1].process_groups[0])
    ranks = ranks_of(replicas) if replicas else ()
    _TURNS.set(queue, _TURNS_BY_RANKS.of(current_job()).setdefault(ranks, Turns(ranks)))
    return queue


_QUEUE = Field(PATCH.id, _new_queue)
# A slot refers back to its bucket group. The cycle costs nothing, since DDP's own hooks already form one.
_SLOT: Field[Slot | None] = Field(PATCH.id, lambda group: None)
_TURNS = Field(PATCH.id, lambda queue: Turns(()))
_TURNS_BY_RANKS: Field[dict[Ranks, Turns]] = Field(PATCH.id, lambda job: {})


def _turns_of(queue: Queue) -> Turns:
    return _TURNS.of(queue.chunks[0])


def build(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _QUEUE.of(model)


def begin_step(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> Any:
    """A model that was built before the patch was applied gets its queue here, between two steps."""
    if queue := _QUEUE.of(model):
        queue.clear()
        _turns_of(queue).cleared(queue)
    return original(model, *args, **kwargs)


def look_before_forward(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and (queue := _QUEUE.get(model)):
        queue.look_for_old_sums()
    return original(model, *args, **kwargs)


def link_chunks(original: Original, **options: Any) -> Any:
    """The chunks of one model share their process groups, so they must share one order too."""
    chunks = [queue for chunk in as_list(options["model"])[::-1] if (queue := _queue_inside(chunk))]
    for queue in chunks:
        queue.chunks = chunks
    return original(**options)


def _queue_inside(chunk: torch.nn.Module | None) -> Queue | None:
    return None if chunk is None else _QUEUE.get(chunk) or _queue_inside(getattr(chunk, "module", None))


def count_gradient(original: Original, group: BucketGroup, param: torch.nn.Parameter, *args: Any, **kwargs: Any) -> Any:
    slot = _SLOT.of(group)
    if slot is None:
        return original(group, param, *args, **kwargs)
    queue = slot.queue
    if queue.is_finished:
        queue.resume()
    if slot.launched:
        slot.missed = param
    elif group.is_last_microbatch:
        slot.count(param)
        if not slot.incomplete and _turns_of(queue).is_turn_of(queue):
            queue.launch_complete(*args, **kwargs)
    return None


def launch_once(original: Original, group: BucketGroup, *args: Any, **kwargs: Any) -> Any:
    if slot := _SLOT.of(group):
        if slot.launched:
            return None
        if group.grad_reduce_handle is not None:
            raise GradfixError("overlap_grad_reduce: the previous step ended without finish_grad_sync()")
        slot.launched = True
    return original(group, *args, **kwargs)


def start(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> Any:
    if queue := _QUEUE.get(model):
        queue.resume()
        _turns_of(queue).launch_rest(queue)
    return original(model, *args, **kwargs)


def finish(original: Original, model: DataParallel, *args: Any, **kwargs: Any) -> Any:
    queue = _QUEUE.get(model)
    if queue is None:
        return original(model, *args, **kwargs)
    queue.resume()
    queue.refuse_uncleared()
    _turns_of(queue).launch_rest(queue, *args, **kwargs)
    for slot in queue.slots.values():
        if slot.missed is not None:
            raise slot.too_late(slot.missed)
    result = original(model, *args, **kwargs)
    if queue.has_skipped_a_parameter():
        PATCH.acted()
    elif queue.has_left_its_peers_order():
        PATCH.changed_results(on_every_rank=False)
    queue.finish(before_collective=_turns_of(queue).catch_up)
    return result
