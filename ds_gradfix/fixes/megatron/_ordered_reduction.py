"""Route the launches of DDP's overlapped reductions through a `Queue` for each model."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ...boundary.job import PerDefaultGroup
from ...errors import GradfixError
from ...registry import Edits, Unrecognised
from ...registry.shape import expect
from ._bucket_queue import Queue, Slot
from ._peers import Peers, ranks_of
from ._targets import as_list, core, expect_leading
from ._turns import Turns

Function = Callable[..., Any]


def _process_groups(queue: Queue) -> list[Any]:
    return [group for lane in queue.lanes for group in lane.process_groups]


class OrderedReduction:
    def __init__(self, patch_id: str) -> None:
        self._patch_id, self._peers = patch_id, Peers(patch_id, protocol=2)
        self._turns_by_ranks: PerDefaultGroup[dict[tuple[int, ...], Turns]] = PerDefaultGroup(dict)
        self._turns: weakref.WeakKeyDictionary[Queue, Turns] = weakref.WeakKeyDictionary()
        self._queues: weakref.WeakKeyDictionary[Any, Queue] = weakref.WeakKeyDictionary()
        self._slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()  # by id of bucket group
        self._unconfirmed: weakref.WeakSet[Queue] = weakref.WeakSet()

    def install(self, edits: Edits) -> None:
        model = core("distributed.distributed_data_parallel").DistributedDataParallel
        group = getattr(core("distributed.param_and_grad_buffer"), "_ParamAndGradBucketGroup", None)
        if group is None:
            raise Unrecognised("this DistributedDataParallel has no bucket groups, which came with 0.9")
        expect_leading(group, "register_grad_ready", ["self", "param"], uses=["is_last_microbatch", "start_grad_sync"])
        expect(group, "start_grad_sync", uses=["grad_reduce_handle"])
        for name in ("start_grad_sync", "finish_grad_sync", "zero_grad_buffer"):
            expect(model, name, uses=["bucket_groups", "expert_parallel_bucket_groups"])
        edits.wrap(group, "register_grad_ready", self._gradient_arrived)
        edits.wrap(group, "start_grad_sync", self._launch_once)
        edits.wrap(model, "__init__", self._build)
        edits.wrap(model, "zero_grad_buffer", self._begin_step)
        edits.wrap(model, "start_grad_sync", self._start)
        edits.wrap(model, "finish_grad_sync", self._finish)
        edits.wrap(core("pipeline_parallel.schedules"), "forward_backward_pipelining_with_interleaving", self._link)

    def _track(self, model: Any) -> Queue | None:
        if model not in self._queues and model.ddp_config.overlap_grad_reduce:
            queue = self._queues[model] = Queue(model)
            self._slots.update({id(group): slot for group, slot in queue.slots.items()})
            self._unconfirmed.add(queue)
            replicas = getattr(model, "dp_cp_group", None) or (queue.lanes and queue.lanes[-1].process_groups[0])
            ranks = ranks_of(replicas) if replicas else ()
            self._turns[queue] = self._turns_by_ranks().setdefault(ranks, Turns(self._patch_id, ranks))
            for process_group in _process_groups(queue):
                self._peers.post(process_group)
        return self._queues.get(model)

    def _build(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        self._track(model)

    def _begin_step(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        if queue := self._track(model):
            queue.clear()
            self._turns_of(queue).cleared(queue)
        return original(model, *args, **kwargs)

    def _link(self, original: Function, **options: Any) -> Any:
        """The chunks of one model share their process groups, so they must share one order too."""
        chunks = [queue for chunk in as_list(options["model"])[::-1] if (queue := self._queue_inside(chunk))]
        for queue in chunks:
            queue.chunks = chunks
        return original(**options)

    def _queue_inside(self, chunk: Any) -> Queue | None:
        while chunk is not None and chunk not in self._queues:
            chunk = getattr(chunk, "module", None)
        return None if chunk is None else self._queues[chunk]

    def _gradient_arrived(self, original: Function, group: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
        slot = self._slots.get(id(group))
        if slot is None:
            return original(group, param, *args, **kwargs)
        queue = slot.queue
        queue.resume()
        if slot.launched:
            slot.missed = param
        elif group.is_last_microbatch:
            slot.count(param)
            if not slot.incomplete and self._turns_of(queue).is_turn_of(queue):
                queue.launch_complete(*args, **kwargs)
        return None

    def _turns_of(self, queue: Queue) -> Turns:
        return self._turns[queue.chunks[0]]

    def _launch_once(self, original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
        if slot := self._slots.get(id(group)):
            if slot.launched:
                return None
            if group.grad_reduce_handle is not None:
                raise GradfixError("overlap_grad_reduce: the previous step ended without finish_grad_sync()")
            slot.launched = True
        return original(group, *args, **kwargs)

    def _start(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        if queue := self._queues.get(model):
            queue.resume()
            self._turns_of(queue).launch_rest(queue)
        return original(model, *args, **kwargs)

    def _finish(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        queue = self._queues.get(model)
        if queue is None:
            return original(model, *args, **kwargs)
        queue.resume()
        queue.refuse_uncleared()
        self._turns_of(queue).launch_rest(queue, *args, **kwargs)
        for slot in queue.slots.values():
            if slot.missed is not None:
                raise slot.too_late(slot.missed)
        result = original(model, *args, **kwargs)
        if queue in self._unconfirmed:
            self._confirm_peers(queue)
        queue.finish(before_collective=self._turns_of(queue).catch_up)
        return result

    def _confirm_peers(self, queue: Queue) -> None:
        for group in queue.slots:
            group.buckets[0].grad_data[:1].cpu()  # once the sums are here, every peer has built its model and posted
        for process_group in _process_groups(queue):
            self._peers.confirm(process_group)
        self._unconfirmed.discard(queue)
