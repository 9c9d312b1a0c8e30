"""One order of gradients for all ranks of a ZeRO-1/2 optimizer.

DeepSpeed's buckets, and so its collectives, follow from the sequence of gradients that it is given. Every rank gives
it the same sequence: a gradient that comes early waits for its turn, and one that never comes is zeros. The ranks
learn the sequence in the first pass, a bucket at a time, so that pass needs little more memory than the others.
A rank talks to its peers only after it has sent all that was agreed, which keeps the collectives paired.
"""

from __future__ import annotations

from typing import AbstractSet, Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from .....peers.hosts import host_group
from .....views.zero import TILED, Zero, at_boundary, is_complete, reduces_in_hooks
from .._collectives import least_over_ranks
from ..gradients import Send, give_zero_gradient, open_buckets
from ..sums import SUMS
from . import PATCH
from .several_engines import LINE, will_get_gradient

_ABSENT = 2**62


def _fill_bucket(optimizer: Zero, param: torch.Tensor, group: int) -> None:
    optimizer.reduce_independent_p_g_buckets_and_remove_grads(param, group)


class BucketOrder:
    """Parameters go by DeepSpeed's numbers, which are the same on every rank."""

    def __init__(self, optimizer: Zero) -> None:
        self.params = [(param, group) for group, params in enumerate(optimizer.bit16_groups) for param in params]
        self.order: dict[int, int] = {}  # by turn
        self.unplaced = set(range(len(self.params)))  # no rank has yet reported a gradient for these
        self.learning = True
        self._held_back: AbstractSet[int] = frozenset()  # by another patch, until this optimizer's pass ends
        self._sums = SUMS.of(optimizer)
        self.forget_pass()

    def forget_pass(self) -> None:
        LINE.leave(self)
        self._has_sent_all = False
        self._is_reached: bool | None = None  # asked only while another optimizer waits for this one's first gradient
        self.turn = 0
        self.due: torch.Tensor | None = None  # if set, the parameter whose turn it is, yet to arrive in `.grad`
        self.arrived: dict[int, None] = {}  # in sequence
        self.sent = [False] * len(self.params)
        self.new: dict[int, int] = {}  # the unplaced ones that have arrived, in sequence, with their sizes
        self.new_elements = 0
        self.streams: dict[int, Any] = {}  # on which the gradients that wait for their turn were computed

    def receive(self, send: Send, optimizer: Zero, param: torch.Tensor, i: int) -> None:
        if not (optimizer.partition_gradients or at_boundary(optimizer)):
            send(optimizer, param, i)
        elif self._sums.is_unnoticed:
            return  # no end of this pass would bring the ranks into step again, so the gradient stays in `.grad`
        elif param.grad is not None and TILED not in param.__dict__ and param is self.due:
            # Nearly every gradient of a job comes this way, and the host may set the pace.
            number = self.order[self.turn]
            self.arrived[number], self.sent[number] = None, True
            self.turn, self.due = self.turn + 1, None
            send(optimizer, param, i)
            is_awaited = self.turn in self.order and self.order[self.turn] not in self.arrived
            self.due = self.params[self.order[self.turn]][0] if is_awaited else None
            if self.due is None or not self.due.requires_grad:
                self._go_on(optimizer, send)
        elif is_complete(optimizer, param):
            self._receive_any(optimizer, optimizer.get_param_id(param), send)

    def _receive_any(self, optimizer: Zero, number: int, send: Send) -> None:
        if self.sent[number]:
            param, group = self.params[number]
            # A frozen parameter is sent without waiting, and ZeRO-1 then comes across the zeros that stood in for it.
            if param.requires_grad:  # a second gradient, which DeepSpeed refuses
                send(optimizer, param, group)
            return
        if not self.arrived and self not in LINE:
            LINE.join(self, optimizer)
        self.arrived[number] = None
        if number in self.unplaced:
            self._note_new(number)
        self._go_on(optimizer, send)
        if not self.sent[number] and not get_accelerator().resolves_data_dependency():
            self.streams[number] = get_accelerator().current_stream()

    def _go_on(self, optimizer: Zero, send: Send) -> None:
        if not LINE.lets_send(self):
            return
        self._send_in_turn(optimizer, send, wait=True)
        if self.learning and self.turn == len(self.order) and self.new_elements > optimizer.reduce_bucket_size:
            self._extend(optimizer, finished=False)
            self._send_in_turn(optimizer, send, wait=True)

    def note_output(self, optimizer: Zero) -> None:
        """The pass has reached the engine's output. Unlike its first gradient, that comes alike on all ranks."""
        if not self.arrived:
            self._is_reached = None
            LINE.join(self, optimizer)

    def awaits_gradients(self, optimizer: Zero) -> bool:
        if not self.arrived:
            if self._is_reached is None:
                self._is_reached = reduces_in_hooks(optimizer) and any(will_get_gradient(p) for p, _ in self.params)
            return self._is_reached and not self._sums.is_unnoticed
        if self.learning:
            return any(param.requires_grad and n not in self.arrived for n, (param, _) in enumerate(self.params))
        return self._is_stalled()

    def _is_stalled(self) -> bool:
        return self.turn in self.order and self.order[self.turn] not in self._held_back

    def catch_up(self, optimizer: Zero) -> None:
        """Send all that a peer may have sent in mid-pass. No more gradients may come."""
        if self.arrived and self.learning:
            self._send_all(optimizer)
        while self.arrived and self._is_stalled():
            self.turn, self.due = self.turn + 1, None
            self._send(optimizer, self.order[self.turn - 1], _fill_bucket)

    def finish(self, optimizer: Zero) -> None:
        LINE.catch_up_at_the_end()
        if not self._has_sent_all:
            self._send_all(optimizer)
        self.forget_pass()

    def _send_all(self, optimizer: Zero) -> None:
        if not self.arrived:
            open_buckets(optimizer)
        for number in sorted(self.unplaced):  # ZeRO-1 can hold gradients from earlier micro-batches
            if optimizer.get_param_gradient_attribute(self.params[number][0]) is not None:
                self.arrived[number] = None
                self._note_new(number)
        self._send_in_turn(optimizer, _fill_bucket, wait=False)
        if self.learning or (self.unplaced and at_boundary(optimizer)):
            self._agree_on_the_rest(optimizer, _fill_bucket)
        elif self.unplaced:
            self._send_unplaced(optimizer, _fill_bucket)
        self.learning, self._has_sent_all = False, True

    def holds_unannounced(self, optimizer: Zero) -> bool:
        """Whether a gradient is there for which no hook has run in this pass."""
        unmet = (number for number, sent in enumerate(self.sent) if not sent and number not in self.arrived)
        return any(optimizer.get_param_gradient_attribute(self.params[number][0]) is not None for number in unmet)

    def expect_last(self, numbers: AbstractSet[int]) -> None:
        self._held_back = numbers
        self._move_last(numbers)

    def _move_last(self, numbers: AbstractSet[int]) -> None:
        """So that no other gradient waits for these. All ranks must call it alike, between passes."""
        self.order = dict(enumerate(sorted(self.order.values(), key=numbers.__contains__)))

    def _note_new(self, number: int) -> None:
        if number not in self.new:
            self.new[number] = self.params[number][0].numel()
            self.new_elements += self.new[number]

    def _send_in_turn(self, optimizer: Zero, send: Send, wait: bool) -> None:
        self.due = None
        while self.turn in self.order:
            number = self.order[self.turn]
            param = self.params[number][0]
            if wait and number not in self.arrived and param.requires_grad:
                self.due = None if optimizer.use_grad_accum_attribute else param
                return
            self.turn += 1
            self._send(optimizer, number, send)

    def _send(self, optimizer: Zero, number: int, send: Send) -> None:
        param, group = self.params[number]
        if optimizer.get_param_gradient_attribute(param) is None:
            give_zero_gradient(optimizer, param)
        if not getattr(param, TILED, True):  # the peers will send it, so this rank must too
            param.ds_grad_is_ready = True
        self.sent[number] = True
        own = self.streams.pop(number, None)
        if own is None or own == (current := get_accelerator().current_stream()):
            send(optimizer, param, group)
            return
        # Its memory belongs to its own stream, and the bucket that it may fill or flush is in use on this one.
        own.wait_stream(current)
        with get_accelerator().stream(own):
            send(optimizer, param, group)
        current.wait_stream(own)

    def _extend(self, optimizer: Zero, finished: bool) -> bool:
        """Place the new gradients of the first rank that has any, in its sequence. Only those travel.

        Returns whether there is no more to agree on: every rank has finished its pass, and none has a new gradient.
        """
        group, span = optimizer.dp_process_group, len(self.params) + 1
        rank = dist.get_rank(group)
        ours = [rank * span + len(self.new) if self.new else _ABSENT, finished]
        if self.learning:
            bid, all_finished = least_over_ranks(ours, group)
        else:  # asked at every boundary while a parameter stays unused, so not through the device
            device = torch.device(get_accelerator().current_device_name())
            bid, all_finished = host_group(PATCH.id, group, device).least(ours)
        if bid == _ABSENT:
            return bool(all_finished)
        first, count = divmod(bid, span)
        placed = least_over_ranks(list(self.new) if rank == first else [_ABSENT] * count, group)
        self.order.update(enumerate(placed, len(self.order)))
        self.unplaced.difference_update(placed)
        self.new_elements -= sum(self.new.pop(number, 0) for number in placed)
        return False

    def _agree_on_the_rest(self, optimizer: Zero, send: Send) -> None:
        while not self._extend(optimizer, finished=True):
            self._send_in_turn(optimizer, send, wait=False)
        if self.learning:
            used = [number in self.arrived for number in range(len(self.params))]
            everywhere = least_over_ranks(used, optimizer.dp_process_group)
            self._move_last({number for number, regular in enumerate(everywhere) if not regular})

    def _send_unplaced(self, optimizer: Zero, send: Send) -> None:
        """Asking whether any rank has used them would make the host wait for the device in every micro-batch."""
        optimizer.reduce_ipg_grads()  # the last bucket keeps its size, which on three or more ranks sets the rounding
        if optimizer.overlap_comm and not get_accelerator().resolves_data_dependency():
            get_accelerator().current_stream().wait_stream(optimizer.reduction_stream)  # its buffer is filled next
        for number in sorted(self.unplaced):
            self._send(optimizer, number, send)
