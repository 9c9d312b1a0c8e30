"""One order of gradients for all ranks of a ZeRO-1/2 optimizer.

DeepSpeed's buckets, and so its collectives, follow from the sequence of gradients that it is given. Every rank gives
it the same sequence: a gradient that comes early waits for its turn, and one that only the peers have is zeros.

The ranks agree on the sequence as they go, a few gradients at a time. If the first pass shows that all of them use
every parameter in one order, that order is fixed, and they need not talk again until all of them leave it.
A rank talks to its peers only after it has sent all that was agreed, which keeps the collectives paired.
"""

from __future__ import annotations

import math
from typing import AbstractSet, Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from .....errors import GradfixError
from .....peers.hosts import HostGroup, host_group
from .....views.parameter import Param
from .....views.zero import TILED, Zero, at_boundary, is_complete, reduces_in_hooks, replicas_of
from ...passes.record import OF_OPTIMIZER
from ..gradients import Send, give_zero_gradient, open_buckets
from . import PATCH
from .fixed_order import FixedOrder
from .prospects import Prospects
from .several_engines import LINE, will_get_gradient

_ABSENT = 2**62
_PORTIONS = 32  # gradients wait to be agreed on until they are this part of the model, or fill a bucket


def _fill_bucket(optimizer: Zero, param: Param, group: int) -> None:
    optimizer.reduce_independent_p_g_buckets_and_remove_grads(param, group)


class BucketOrder:
    """Parameters go by DeepSpeed's numbers, which are the same on every rank."""

    def __init__(self, optimizer: Zero) -> None:
        self.params = [(param, group) for group, params in enumerate(optimizer.bit16_groups) for param in params]
        self._sizes = [param.numel() for param, _ in self.params]
        overlaps = optimizer.partition_gradients or optimizer.overlap_comm
        self._portion = min(optimizer.reduce_bucket_size, sum(self._sizes) / _PORTIONS) if overlaps else math.inf
        self._device = torch.device(get_accelerator().current_device_name())
        self._has_streams = not get_accelerator().resolves_data_dependency()
        self._peers = HostGroup(optimizer.dp_process_group, self._device)  # most jobs never need the hosts' sockets
        self._rank = dist.get_rank(optimizer.dp_process_group)
        self._is_first_pass = True
        self._fixed: FixedOrder | None = None  # set while the order is fixed
        self._last: AbstractSet[int] = frozenset()  # held back by another patch, until this optimizer's pass ends
        self._passes, self._prospects = OF_OPTIMIZER.of(optimizer), Prospects()
        self.forget_pass()

    def forget_pass(self) -> None:
        LINE.leave(self)
        self._prospects.forget_pass()
        if self._fixed is None:
            self.order: list[int] = []
        self._placed = len(self.order)
        self._has_sent_all = self._ranks_differ = False
        self._is_reached: bool | None = None  # asked only while another optimizer waits for this one's first gradient
        self._leads_line = True  # no other optimizer that this pass reaches comes before it
        self._awaited = 0  # no parameter before this one can still get a gradient
        self.turn = 0
        self.arrived: dict[int, None] = {}  # in sequence
        self.sent = [False] * len(self.params)
        self.waiting: dict[int, Any] = {}  # have arrived and are not sent, each with the stream that computed it
        self.new: dict[int, None] = {}  # those of them that have no place in the order, in sequence
        self.new_elements = 0

    def receive(self, send: Send, optimizer: Zero, param: Param, i: int) -> None:
        running, number = self._passes.running, optimizer.param_id[id(param)]
        if not (optimizer.partition_gradients or at_boundary(optimizer)):
            send(optimizer, param, i)
        elif (running and running.stays_in_grad) or not is_complete(optimizer, param):
            return
        elif (
            self.arrived and self.order[self.turn : self.turn + 1] == [number] and self._leads_line and not self.waiting
        ):
            self.turn, self.arrived[number], self.sent[number] = self.turn + 1, None, True  # as nearly all are
            send(optimizer, param, i)
        elif not self.sent[number]:
            self._take(optimizer, number, send)
        # ZeRO-1 without overlap goes through all parameters, and comes across those that were sent in their turn.
        elif reduces_in_hooks(optimizer):
            send(optimizer, param, i)  # a second gradient, which DeepSpeed refuses

    def _take(self, optimizer: Zero, number: int, send: Send | None) -> None:
        """Note a gradient's arrival, and send what can go now. Without `send`, nothing goes yet."""
        if not self.arrived:
            self._begin(optimizer)
        is_placed = self._fixed is not None or number in self._last or number in self.order[self.turn :]
        if not (is_placed or number in self.new):
            self.new[number] = None
            self.new_elements += self._sizes[number]
        self.arrived[number] = self.waiting[number] = None
        has_work = self.turn < self._placed or self.new_elements > self._portion
        if send is not None and has_work and (self._leads_line or LINE.lets_send(self)):
            self._send_in_turn(optimizer, send, wait=True)
            while self.turn == self._placed and self.new_elements > self._portion and self._may_agree(optimizer):
                self._agree(optimizer, finished=False)
                self._send_in_turn(optimizer, send, wait=True)
        if self._has_streams and number in self.waiting:
            self.waiting[number] = get_accelerator().current_stream()

    def _begin(self, optimizer: Zero) -> None:
        if self not in LINE:
            self._leads_line = LINE.join(self, optimizer)
        if self._is_first_pass:
            self._prospects.read(self._passes.roots_of_reducing_pass())

    def _may_agree(self, optimizer: Zero) -> bool:
        """On stock a pass that no engine has started involves no other rank until it has filled a bucket."""
        running = self._passes.running
        is_local = self.new_elements <= optimizer.reduce_bucket_size and running and running.is_plain_pytorch()
        return not (is_local or self._has_sent_all)

    def note_output(self, optimizer: Zero) -> None:
        """The pass has reached the engine's output. Unlike first gradients, outputs come in one order on all ranks."""
        if not self.arrived:
            self._is_reached = None
            self._leads_line = LINE.join(self, optimizer)

    def awaits_gradients(self, optimizer: Zero) -> bool:
        if not self.arrived:
            if self._is_reached is None:
                self._is_reached = reduces_in_hooks(optimizer) and any(will_get_gradient(p) for p, _ in self.params)
            return self._is_reached and not ((running := self._passes.running) and running.stays_in_grad)
        while self._awaited < len(self.params) and not self._may_arrive(self._awaited):
            self._awaited += 1
        return self._awaited < len(self.params)

    def _may_arrive(self, number: int) -> bool:
        param = self.params[number][0]
        if number in self.arrived or number in self._last or not param.requires_grad:
            return False
        return not self._prospects.rules_out(param, self._passes.roots_of_reducing_pass())

    def catch_up(self, optimizer: Zero) -> None:
        """Send all that a peer may have sent in mid-pass. No more gradients may come."""
        if self.arrived and not self._has_sent_all:
            self._send_all(optimizer)

    def finish(self, optimizer: Zero) -> None:
        LINE.catch_up_at_the_end()
        if not self._has_sent_all:
            self._send_all(optimizer)
        if self.new:
            name = optimizer.param_names.get(self.params[next(iter(self.new))][0], "a parameter")
            raise GradfixError(
                f"{name} got a gradient that the graph of the backward pass did not show, after the ranks had agreed "
                "that no more would come. Run one backward pass for each engine."
            )
        for number in sorted(self._last):
            self._send(optimizer, number, _fill_bucket)
        self._learn_from_pass(optimizer)
        self.forget_pass()

    def _learn_from_pass(self, optimizer: Zero) -> None:
        self._prospects.learn_from(self.params[number][0] for number in self.arrived)
        if self._fixed is not None:
            arrived = [number for number in self.arrived if number not in self._last]
            self._fixed.note_pass(None if arrived == self.order else arrived)
        elif self._ranks_differ:
            PATCH.changed_results()
        if self._is_first_pass:
            self._is_first_pass = False
            if self._ranks_differ or len(self.order) < len(self.params):
                self._unfix(optimizer)
            else:
                self._fixed = FixedOrder(optimizer)

    def after_step(self, optimizer: Zero) -> None:
        if self._fixed is not None and self._fixed.have_all_left():
            self._unfix(optimizer)
            self.forget_pass()

    def _unfix(self, optimizer: Zero) -> None:
        """All ranks call it together."""
        self._fixed, self._peers = None, host_group(PATCH.id, optimizer.dp_process_group, self._device)

    def _send_all(self, optimizer: Zero) -> None:
        if not self.arrived:
            open_buckets(optimizer)
        unannounced = [  # ZeRO-1 can hold gradients from earlier micro-batches
            number
            for number, is_sent in enumerate(self.sent)
            if not (is_sent or number in self.arrived or number in self._last)
            and optimizer.get_param_gradient_attribute(self.params[number][0]) is not None
        ]
        if unannounced and (optimizer.cpu_offload or replicas_of(optimizer) > 1):
            PATCH.changed_results("a gradient that the last micro-batch did not add to was lost", on_every_rank=False)
        for number in unannounced if self._fixed is None else ():
            self._take(optimizer, number, None)
        self._send_in_turn(optimizer, _fill_bucket, wait=False)
        is_agreed = self._fixed is not None
        while not is_agreed:
            is_agreed = self._agree(optimizer, finished=True)
            self._send_in_turn(optimizer, _fill_bucket, wait=False)
        self._has_sent_all = True

    def expect_last(self, numbers: AbstractSet[int]) -> None:
        """Move these to the end, so that no other gradient waits for them. All ranks call it alike, between passes."""
        self._last = numbers
        self.order = [number for number in self.order if number not in numbers]
        self._placed = len(self.order)

    def _send_in_turn(self, optimizer: Zero, send: Send, wait: bool) -> None:
        """With `wait`, stop at a gradient that has not come, unless others wait behind it and it never will."""
        while self.turn < self._placed:
            number = self.order[self.turn]
            if wait and number not in self.arrived and (not self.waiting or self._may_arrive(number)):
                return
            self.turn += 1
            self._send(optimizer, number, send)

    def _send(self, optimizer: Zero, number: int, send: Send) -> None:
        param, group = self.params[number]
        if number not in self.waiting and optimizer.get_param_gradient_attribute(param) is None:
            give_zero_gradient(optimizer, param)
        if TILED in param.__dict__:  # the peers will send it, so this rank must too
            param.ds_grad_is_ready = True
        self.sent[number] = True
        own = self.waiting.pop(number, None)
        if own is None or own == (current := get_accelerator().current_stream()):
            send(optimizer, param, group)
            return
        # The gradient belongs to its own stream, but the bucket that it may fill or flush is in use on the current one.
        own.wait_stream(current)
        with get_accelerator().stream(own):
            send(optimizer, param, group)
        current.wait_stream(own)

    def _agree(self, optimizer: Zero, finished: bool) -> bool:
        """Place the new gradients of the first rank that has any, in its sequence.

        Returns whether there is no more to agree on: every rank has finished its pass, and all it has is placed.
        """
        span, placed = len(self.params) + 1, list(self.new)
        digest = hash(tuple(placed)) >> 2  # tuples of integers hash alike in every process
        ours = [self._rank * span + len(placed) if placed else _ABSENT, finished, digest, -digest]
        bid, all_finished, least, negated_most = self._peers.least(ours)
        is_alike = least == -negated_most
        if not is_alike:
            self._ranks_differ = True
            first, count = divmod(bid, span)
            placed = self._peers.least(placed if self._rank == first else [_ABSENT] * count)
        self.order += placed
        self._placed = len(self.order)
        for number in self.new.keys() & placed:
            del self.new[number]
            self.new_elements -= self._sizes[number]
        return is_alike and bool(all_finished)
