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

PEERS = Peers("zero-bucket-order", protocol="1")
_ABSENT = 2**62


class BucketOrder:
    """Parameters go by DeepSpeed's numbers, which are the same on every rank."""

    def __init__(self, optimizer: Any) -> None:
        self.params = [(param, group) for group, params in enumerate(optimizer.bit16_groups) for param in params]
        self.order: list[int] = []
        self.unplaced = set(range(len(self.params)))  # no rank has yet reported a gradient for these
        self.learning = True
        self.turn = 0  # in `order`
        self.arrived: dict[int, None] = {}  # in this pass, in sequence
        self.sent: set[int] = set()
        self.unplaced_elements = 0

    def receive(self, optimizer: Any, number: int, send: Send) -> None:
        if number in self.sent:  # a second gradient, which DeepSpeed refuses
            send(optimizer, *self.params[number])
            return
        self.arrived[number] = None
        self._send_in_turn(optimizer, send, wait=True)
        if self.learning and number in self.unplaced:
            self.unplaced_elements += self.params[number][0].numel()
            if self.turn == len(self.order) and self.unplaced_elements > optimizer.reduce_bucket_size:
                self._extend(optimizer, finished=False)
                self._send_in_turn(optimizer, send, wait=True)

    def finish(self, optimizer: Any) -> None:
        send = type(optimizer).reduce_independent_p_g_buckets_and_remove_grads
        if not self.arrived:
            open_buckets(optimizer)
        for number in sorted(self.unplaced):  # ZeRO-1 can hold gradients from earlier micro-batches
            if optimizer.get_param_gradient_attribute(self.params[number][0]) is not None:
                self.arrived[number] = None
        self._send_in_turn(optimizer, send, wait=False)
        if self.learning or (self.unplaced and at_boundary(optimizer)):
            self._agree_on_the_rest(optimizer, send)
        elif self.unplaced:
            self._send_unplaced(optimizer, send)
        self.learning, self.turn, self.arrived, self.sent = False, 0, {}, set()

    def move_last(self, numbers: Iterable[int]) -> None:
        """So that no other gradient waits for these. All ranks must call it alike, between passes."""
        self.order.sort(key=set(numbers).__contains__)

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

    def _extend(self, optimizer: Any, finished: bool) -> tuple[bool, list[int]]:
        """Place the new gradients: rank 0's in its sequence, then those that rank 1 adds, and so on.

        Returns whether every rank has finished its pass, and the parameters that some rank has had no gradient for.
        """
        count, group = len(self.params), optimizer.dp_process_group
        bids, first = [_ABSENT] * count, dist.get_rank(group) * count
        for position, number in enumerate(self.arrived):
            bids[number] = first + position
        used = [int(number in self.arrived) for number in range(count)]
        least = least_over_ranks([*bids, *used, int(finished)], group)
        new = sorted((number for number in self.unplaced if least[number] != _ABSENT), key=least.__getitem__)
        self.order += new
        self.unplaced.difference_update(new)
        self.unplaced_elements = 0
        return bool(least[-1]), [number for number in range(count) if not least[count + number]]

    def _agree_on_the_rest(self, optimizer: Any, send: Send) -> None:
        all_finished = False
        while not all_finished:
            all_finished, irregular = self._extend(optimizer, finished=True)
            self._send_in_turn(optimizer, send, wait=False)
        if self.learning:
            self.move_last(irregular)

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
