"""Reduce a parameter's gradient once a pass, however many times autograd adds to it.

Nothing tells a hook that its parameter will get another gradient. The first pass therefore sets late gradients aside
and reduces them afterwards, like one more micro-batch. From then on those parameters wait for the end of each pass.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.compiler import never_compiled
from .....views.engine import Engine
from .....views.parameter import Param
from .....views.stage3 import Stage3, bucket_to_reduce
from .....views.zero import TILED, Zero, at_boundary, uses_muon
from ...engine.lifetime import HANDSHAKE
from ...passes.record import OF_OPTIMIZER
from .._collectives import least_over_ranks
from ..events import repeats_found
from ..gradients import Send, open_buckets
from ..names import listed, names_in
from . import PATCH

_WAY_OUT = "Checkpoint with use_reentrant=False, or use ZeRO stage 1 without overlap_comm."


class _Repeats:
    def __init__(self, optimizer: Zero) -> None:
        HANDSHAKE.confirm(optimizer.dp_process_group)
        self._passes = OF_OPTIMIZER.of(optimizer)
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

    @never_compiled  # DeepSpeed's reduction may not compile once it has met buckets of several shapes
    def receive(self, send: Send, optimizer: Zero, param: Param, i: int) -> None:
        number, group, running = optimizer.param_id[id(param)], i, self._passes.running
        if self.sending or not (optimizer.partition_gradients or at_boundary(optimizer)):
            send(optimizer, param, group)
        elif number in self.set_aside:
            self._take_late(number, param, group)
        elif TILED in param.__dict__ and not param.__dict__[TILED]:
            # More tiles will add to it. Before 0.18.6 it would take room in a bucket that does not list it.
            return
        elif (param.grad_accum if optimizer.use_grad_accum_attribute else param.grad) is None:
            send(optimizer, param, group)
        # ZeRO-1 has room for all the gradients, so its first pass can simply wait.
        elif number in self.repeated or (self.learning and not optimizer.partition_gradients):
            if number in self.waiting and not (running and running.is_plain_pytorch()):
                PATCH.acted()
                self.repeated.add(number)
            self.waiting[number] = group
        elif number in self.waiting or (running and running.stays_in_grad and running.is_plain_pytorch()):
            self.waiting[number] = group  # the script may add to it in further passes, or read it
        elif number in self.seen:
            PATCH.acted()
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

    def _protect(self, number: int, param: Param, incoming: Any) -> None:
        """Runs before autograd adds to `param.grad`, which by now may be a bucket in flight or a reduced gradient."""
        self.set_aside.setdefault(number, param.grad)
        param.grad = None

    def _take_late(self, number: int, param: Param, group: int) -> None:
        late, param.grad = param.grad, self.set_aside.pop(number)
        if late is not None:
            PATCH.acted()
            self.late[number] = (group, self.late[number][1].add_(late) if number in self.late else late)

    def _remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    @never_compiled
    def finish(self, optimizer: Zero, epilogue: Callable[[Zero], Any]) -> None:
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

    def _send_waiting(self, optimizer: Zero, epilogue: Callable[[Zero], Any]) -> None:
        waiting, self.waiting, self.seen, self.sending = self.waiting, {}, {}, True
        try:
            for number, group in waiting.items():
                optimizer.reduce_ready_partitions_and_remove_grads(optimizer.param_dict[number], group)
        finally:
            self.sending = False
        epilogue(optimizer)

    def _agree(self, optimizer: Zero) -> None:
        numbers = sorted(optimizer.param_dict)
        once = [int(number not in self.late and number not in self.repeated) for number in numbers]
        once = least_over_ranks(once, optimizer.dp_process_group)
        self.repeated = {number for number, only_once in zip(numbers, once) if not only_once}
        for listen in repeats_found.of(optimizer):
            listen(optimizer, self.repeated)

    def _send_late(self, optimizer: Zero, epilogue: Callable[[Zero], Any]) -> None:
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


def _names(optimizer: Zero, numbers: list[int]) -> str:
    return listed(
        [optimizer.param_names.get(optimizer.param_dict[number], f"parameter {number}") for number in numbers]
    )


def passing_on_once(original: Send, optimizer: Zero) -> Send:
    return functools.partial(_REPEATS.of(optimizer).receive, original)


def send_repeated(original: Callable[[Zero], Any], optimizer: Zero) -> None:
    _REPEATS.of(optimizer).finish(optimizer, original)


def forget_pass(engine: Engine) -> None:
    if repeats := _REPEATS.get(engine.optimizer):
        repeats.forget_pass()


def name_repeated(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> Any:
    """Explain ZeRO-3's bare assertion on a parameter that is twice in a bucket. Merging would race another stream."""
    bucket = bucket_to_reduce(optimizer, args)
    if len(set(map(id, bucket))) < len(bucket):
        counts = collections.Counter(map(id, bucket))
        names = names_in(optimizer.module, (param for param in bucket if counts[id(param)] > 1))
        PATCH.acted()
        raise GradfixError(
            f"{names} got two gradients in one backward pass, which ZeRO-3 cannot reduce in one bucket. "
            "Checkpoint with use_reentrant=False, or use ZeRO stage 2."
        )
    return original(optimizer, *args, **kwargs)


_REPEATS = Field(PATCH.id, _Repeats, close=_Repeats.forget_pass)
