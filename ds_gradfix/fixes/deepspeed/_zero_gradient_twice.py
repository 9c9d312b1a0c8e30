"""Reduce a parameter's gradient once a pass, however many times autograd adds to it.

Nothing tells a hook that its parameter will get another gradient. The first pass therefore sets late gradients aside
and reduces them afterwards, like one more micro-batch. From then on those parameters wait for the end of each pass.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable

from ...errors import GradfixError
from ._zero import (
    PassState,
    Send,
    is_complete,
    is_zenflow,
    least_over_ranks,
    listed,
    open_buckets,
    reduces_now,
    stage3_bucket,
    state_of,
    uses_muon,
)
from ._zero_bucket_order import order_of
from ._zero_peers import Peers

PEERS = Peers("zero-gradient-twice", protocol="1")
_WAY_OUT = "Checkpoint with use_reentrant=False, or use ZeRO stage 1 without overlap_comm."


class Repeats(PassState):
    def __init__(self, optimizer: Any) -> None:
        self.learning = True
        self.repeated: set[int] = set()  # on any rank
        self.sending = False
        self.hooks: list[Any] = []
        self.forget_pass()

    def forget_pass(self) -> None:
        self._remove_hooks()
        self.seen: dict[int, None] = {}  # in this pass, in sequence
        self.waiting: dict[int, int] = {}  # for the end of the pass, each with its group
        self.late: dict[int, tuple[int, Any]] = {}  # each with its group and the sum of its late gradients
        self.set_aside: dict[int, Any] = {}  # gradients that belong to DeepSpeed, while autograd writes another

    def receive(self, optimizer: Any, param: Any, group: int, send: Send) -> None:
        number = optimizer.get_param_id(param)
        if number in self.set_aside:
            self._take_late(number, param, group)
        elif not is_complete(optimizer, param):
            send(optimizer, param, group)
        # ZeRO-1 has room for all the gradients, so its first pass can simply wait.
        elif number in self.repeated or (self.learning and not optimizer.partition_gradients):
            if number in self.waiting:
                self.repeated.add(number)
            self.waiting[number] = group
        elif number in self.seen:
            raise GradfixError(
                f"{_names(optimizer, [number])} got a second gradient in one backward pass, after ZeRO had taken the "
                f"first. That is supported only if it also happens in the job's first backward pass. {_WAY_OUT} "
                "If the pass before this one raised an error, call engine.zero_grad() before you go on."
            )
        else:
            self.seen[number] = None
            if self.learning:
                self.hooks.append(param.register_hook(functools.partial(self._protect, number, param)))
            send(optimizer, param, group)

    def _protect(self, number: int, param: Any, incoming: Any) -> None:
        """Runs before autograd adds to `param.grad`, which by now may be a bucket in flight or a reduced gradient."""
        self.set_aside.setdefault(number, param.grad)
        param.grad = None

    def _take_late(self, number: int, param: Any, group: int) -> None:
        late, param.grad = param.grad, self.set_aside.pop(number)
        if late is not None:
            self.late[number] = (group, self.late[number][1].add_(late) if number in self.late else late)

    def _remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def finish(self, optimizer: Any, epilogue: Callable[[Any], Any]) -> None:
        self._remove_hooks()
        while self.set_aside:  # `torch.autograd.grad` runs the first hook without the second
            number, gradient = self.set_aside.popitem()
            optimizer.param_dict[number].grad = gradient
        self._send_waiting(optimizer, epilogue)
        if self.learning:
            self.learning = False
            self._agree(optimizer)
            if self.repeated and optimizer.partition_gradients:
                self._send_late(optimizer, epilogue)

    def _send_waiting(self, optimizer: Any, epilogue: Callable[[Any], Any]) -> None:
        waiting, self.waiting, self.seen, self.sending = self.waiting, {}, {}, True
        try:
            for number, group in waiting.items():
                optimizer.reduce_ready_partitions_and_remove_grads(optimizer.param_dict[number], group)
        finally:
            self.sending = False
        epilogue(optimizer)

    def _agree(self, optimizer: Any) -> None:
        numbers = sorted(optimizer.param_dict)
        once = [int(number not in self.late and number not in self.repeated) for number in numbers]
        once = least_over_ranks(once, optimizer.dp_process_group)
        self.repeated = {number for number, only_once in zip(numbers, once) if not only_once}
        if (order := order_of(optimizer)) is not None:
            order.move_last(self.repeated)

    def _send_late(self, optimizer: Any, epilogue: Callable[[Any], Any]) -> None:
        if uses_muon(optimizer):
            raise GradfixError(
                f"{_names(optimizer, sorted(self.repeated))} got two gradients in one backward pass, which ZeRO-2 "
                f"cannot add up for the Muon optimizer. {_WAY_OUT}"
            )
        open_buckets(optimizer)
        while self.late:
            number, (group, gradient) = self.late.popitem()
            optimizer.param_dict[number].grad, self.waiting[number] = gradient, group
        self._send_waiting(optimizer, epilogue)


def _names(optimizer: Any, numbers: list[int]) -> str:
    return listed(
        [optimizer.param_names.get(optimizer.param_dict[number], f"parameter {number}") for number in numbers]
    )


def _create(optimizer: Any) -> Repeats | None:
    if is_zenflow(optimizer) or not (optimizer.partition_gradients or optimizer.overlap_comm):
        return None  # nothing is reduced before the pass has ended
    PEERS.confirm(optimizer.dp_process_group)
    return Repeats(optimizer)


def pass_on_once(original: Send, optimizer: Any, param: Any, i: int) -> None:
    repeats = state_of(optimizer, "_gradfix_repeats", _create)
    if repeats is None or repeats.sending or not reduces_now(optimizer):
        original(optimizer, param, i)
    else:
        repeats.receive(optimizer, param, i, original)


def send_repeated(original: Callable[[Any], Any], optimizer: Any) -> None:
    repeats = state_of(optimizer, "_gradfix_repeats", _create)
    if repeats is None:
        original(optimizer)
    else:
        repeats.finish(optimizer, original)


def name_repeated(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """ZeRO-3 fails a bare assertion here. Merging the entries is unsafe, because another stream fills the bucket."""
    bucket = stage3_bucket(optimizer, args)
    if len(set(map(id, bucket))) < len(bucket):
        counts = collections.Counter(map(id, bucket))
        names = [name for name, param in optimizer.module.named_parameters() if counts[id(param)] > 1]
        raise GradfixError(
            f"{listed(names)} got two gradients in one backward pass, which ZeRO-3 cannot reduce in one bucket. "
            "Checkpoint with use_reentrant=False, or use ZeRO stage 2."
        )
    return original(optimizer, *args, **kwargs)
