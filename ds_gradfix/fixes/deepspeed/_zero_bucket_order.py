"""One order of gradients for all ranks of a ZeRO-1/2 optimizer.

DeepSpeed's buckets, and so its collectives, follow from the sequence of gradients that it is given. Every rank gives
it the same sequence: a gradient that comes early waits for its turn, and one that never comes is zeros. The ranks
learn the sequence in the first pass, a bucket at a time, so that pass needs little more memory than the others.
A rank talks to its peers only after it has sent all that was agreed, which keeps the collectives paired.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ._zero import (
    PassState,
    Send,
    at_boundary,
    give_zero_gradient,
    is_complete,
    is_zenflow,
    least_over_ranks,
    open_buckets,
    reduces_now,
    state_of,
)
from ._zero_peers import Peers

PEERS = Peers("zero-bucket-order", protocol="2")
_ABSENT = 2**62


class BucketOrder(PassState):
    """Parameters go by DeepSpeed's numbers, which are the same on every rank."""

    def __init__(self, optimizer: Any) -> None:
        self.params = [(param, group) for group, params in enumerate(optimizer.bit16_groups) for param in params]
        self.order: list[int] = []
        self.unplaced = set(range(len(self.params)))  # no rank has yet reported a gradient for these
        self.learning = True
        self.forget_pass()

    def forget_pass(self) -> None:
        self.turn = 0  # in `order`
        self.arrived: set[int] = set()
        self.sent: set[int] = set()
        self.new: dict[int, int] = {}  # the unplaced ones that have arrived, in sequence, with their sizes
        self.new_elements = 0

    def receive(self, optimizer: Any, number: int, send: Send) -> None:
        param, group = self.params[number]
        if number in self.sent:
            # A frozen parameter is sent without waiting, and ZeRO-1 then comes across the zeros that stood in for it.
            if param.requires_grad:  # a second gradient, which DeepSpeed refuses
                send(optimizer, param, group)
            return
        self._note_arrival(number)
        self._send_in_turn(optimizer, send, wait=True)
        if self.learning and self.turn == len(self.order) and self.new_elements > optimizer.reduce_bucket_size:
            self._extend(optimizer, finished=False)
            self._send_in_turn(optimizer, send, wait=True)

    def finish(self, optimizer: Any) -> None:
        send = type(optimizer).reduce_independent_p_g_buckets_and_remove_grads
        if not self.arrived:
            open_buckets(optimizer)
        for number in sorted(self.unplaced):  # ZeRO-1 can hold gradients from earlier micro-batches
            if optimizer.get_param_gradient_attribute(self.params[number][0]) is not None:
                self._note_arrival(number)
        self._send_in_turn(optimizer, send, wait=False)
        if self.learning or (self.unplaced and at_boundary(optimizer)):
            self._agree_on_the_rest(optimizer, send)
        elif self.unplaced:
            self._send_unplaced(optimizer, send)
        self.learning = False
        self.forget_pass()

    def move_last(self, numbers: Iterable[int]) -> None:
        """So that no other gradient waits for these. All ranks must call it alike, between passes."""
        self.order.sort(key=set(numbers).__contains__)

    def _note_arrival(self, number: int) -> None:
        self.arrived.add(number)
        if number in self.unplaced and number not in self.new:
            self.new[number] = self.params[number][0].numel()
            self.new_elements += self.new[number]

    def _send_in_turn(self, optimizer: Any, send: Send, wait: bool) -> None:
        while self.turn < len(self.order):
            number = self.order[self.turn]
            if wait and number not in self.arrived and self.params[number][0].requires_grad:
                return
            self.turn += 1
            self._send(optimizer, number, send)

    def _send(self, optimizer: Any, number: int, send: Send) -> None:
        param, group = self.params[number]
        if optimizer.get_param_gradient_attribute(param) is None:
            give_zero_gradient(optimizer, param)
        self.sent.add(number)
        if not getattr(param, "ds_grad_is_ready", True):  # the peers will send it, so this rank must too
            param.ds_grad_is_ready = True
        send(optimizer, param, group)

    def _extend(self, optimizer: Any, finished: bool) -> bool:
        """Place the new gradients of the first rank that has any, in its sequence. Only those travel.

        Returns whether there is no more to agree on: every rank has finished its pass, and none has a new gradient.
        """
        group, span = optimizer.dp_process_group, len(self.params) + 1
        rank = dist.get_rank(group)
        bid, all_finished = least_over_ranks([rank * span + len(self.new) if self.new else _ABSENT, finished], group)
        if bid == _ABSENT:
            return bool(all_finished)
        first, count = divmod(bid, span)
        placed = least_over_ranks(list(self.new) if rank == first else [_ABSENT] * count, group)
        self.order += placed
        self.unplaced.difference_update(placed)
        self.new_elements -= sum(self.new.pop(number, 0) for number in placed)
        return False

    def _agree_on_the_rest(self, optimizer: Any, send: Send) -> None:
        while not self._extend(optimizer, finished=True):
            self._send_in_turn(optimizer, send, wait=False)
        if self.learning:
            used = [number in self.arrived for number in range(len(self.params))]
            everywhere = least_over_ranks(used, optimizer.dp_process_group)
            self.move_last(number for number, regular in enumerate(everywhere) if not regular)

    def _send_unplaced(self, optimizer: Any, send: Send) -> None:
        """Asking whether any rank has used them would make the host wait for the device in every micro-batch."""
        optimizer.reduce_ipg_grads()  # the last bucket keeps its size, which on three or more ranks sets the rounding
        if optimizer.overlap_comm and not get_accelerator().resolves_data_dependency():
            get_accelerator().synchronize()  # the same buffer is filled next
        for number in sorted(self.unplaced):
            self._send(optimizer, number, send)


def _create(optimizer: Any) -> BucketOrder | None:
    # Even alone, ZeRO-1 with overlap overlooks a gradient that the last micro-batch does not add to.
    overlooks = optimizer.overlap_comm and not optimizer.partition_gradients
    if is_zenflow(optimizer) or (dist.get_world_size(optimizer.dp_process_group) == 1 and not overlooks):
        return None
    PEERS.confirm(optimizer.dp_process_group)
    return BucketOrder(optimizer)


def order_of(optimizer: Any) -> BucketOrder | None:
    return state_of(optimizer, "_gradfix_bucket_order", _create)


def wait_for_turn(original: Send, optimizer: Any, param: Any, i: int) -> None:
    order = order_of(optimizer)
    if order is None or not reduces_now(optimizer):
        original(optimizer, param, i)
    elif is_complete(optimizer, param):
        order.receive(optimizer, optimizer.get_param_id(param), original)


def send_the_rest(original: Callable[..., Any], optimizer: Any) -> Any:
    if (order := order_of(optimizer)) is not None:
        order.finish(optimizer)
    return original(optimizer)
