"""One rank's end of the boundary: activations go on, and the gradients that exist come back."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import torch

from ..errors import BoundaryError
from . import graph
from .description import Description, TensorSpec, memory_order
from .frames import Inbox, Outbox
from .in_band import InBandFrames
from .packing import Packing, is_small
from .slices import Slices
from .structure import TENSOR, Builder, builder, take_apart
from .transport import Transfer, Transport


class Arrival:
    """The activations of one micro-batch, as the leaves of this stage's graph."""

    def __init__(self, build: Builder, leaves: list[torch.Tensor], twins: Sequence[int]) -> None:
        self._build, self._leaves, self._twins = build, leaves, twins
        self._watched: list[tuple[torch.Tensor, int]] = []
        self.differentiable = [leaf for leaf in leaves if leaf.requires_grad]

    def value(self) -> Any:
        return self._build(iter(self._leaves))

    def clone(self) -> Any:
        """The value for the layers, which may change it in place. Copies no large tensor."""
        tensors = [graph.writable(leaf) for leaf in self._leaves]
        self._watched = [(tensors[index], tensors[index]._version) for index in self._twins]
        return self._build(iter(tensors))

    def changed_a_twin(self) -> bool:
        return any(tensor._version != version for tensor, version in self._watched)


class Seeds(NamedTuple):
    """The outputs that got a gradient, and those gradients: the arguments of one backward pass."""

    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor]


class _Link(NamedTuple):
    peer: int
    outbox: Outbox
    inbox: Inbox


class _Send(NamedTuple):
    link: _Link
    description: Description
    tensors: list[torch.Tensor]
    gets_a_reply: bool


def _twins(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The indices of the tensors that start at the same address as another."""
    if len(tensors) < 2:
        return ()
    starts = [tensor.data_ptr() if tensor.numel() else 0 for tensor in tensors]
    counts = collections.Counter(starts)
    return tuple(index for index, start in enumerate(starts) if start and counts[start] > 1)


def _leads_with_a_float(skeleton: Any, tensors: Sequence[torch.Tensor]) -> bool:
    leads = skeleton == TENSOR or (skeleton[0] == "tuple" and skeleton[1][:1] == (TENSOR,))
    return leads and tensors[0].is_floating_point() and tensors[0].numel() > 0


def _leads_with_a_large_float(skeleton: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return _leads_with_a_float(skeleton, tensors) and not is_small(tensors[0])


class Stage:
    """Sends and receives are queued, and happen at `commit`. `key` tells the micro-batches in flight apart.

    With `in_band`, frames travel as device tensors do. A commit must then pair with one commit of each neighbour.
    """

    def __init__(self, transport: Transport, name: str, in_band: bool = False) -> None:
        self.name = name
        self.has_moved_data = False
        self._transport = transport
        self._in_band = InBandFrames(transport) if in_band else None
        self._links: dict[int, _Link] = {}
        self._arrivals: dict[Hashable, Arrival] = {}
        self._awaiting_gradients: dict[Hashable, list[torch.Tensor]] = {}
        self._sends: list[_Send] = []
        self._receives: list[tuple[_Link, Slices | None, Callable[[Packing, list[torch.Tensor]], None]]] = []

    def expect_activations(self, peer: int, count: int) -> None:
        self._link(peer).inbox.expect(count)

    def send_activations(
        self, key: Hashable, peer: int, value: Any, slices: Slices | None = None, keep_data: bool = True
    ) -> None:
        """Without `keep_data`, or if sent as a slice, the first tensor may come back in `Seeds` without its values."""
        skeleton, tensors = take_apart(value, self.name)
        needs, twins = self._await_gradients(key, tensors), _twins(tensors)
        is_sliced = self._queue_send(peer, skeleton, tensors, needs, twins, slices)
        # Twins are left alone, since a further node would change the order in which their gradients are added.
        if (is_sliced or (not keep_data and not twins and _leads_with_a_large_float(skeleton, tensors))) and needs[0]:
            self._awaiting_gradients[key][0] = graph.without_data(tensors[0])

    def receive_activations(
        self, key: Hashable, peer: int, deliver: Callable[[Arrival], None], slices: Slices | None = None
    ) -> None:
        def arrive(packing: Packing, tensors: list[torch.Tensor]) -> None:
            needs = [spec.requires_grad for spec in packing.description.tensors]
            deliver(self._arrive(key, packing.build, tensors, needs, packing.description.twins))

        self._receives.append((self._link(peer), slices, arrive))

    def send_gradients(self, key: Hashable, peer: int, slices: Slices | None = None) -> None:
        gradients = self._gradients_of(key)
        if gradients:
            skeleton, tensors = take_apart(gradients, self.name)
            self._queue_send(peer, skeleton, tensors, [False] * len(tensors), (), slices)

    def receive_gradients(
        self, key: Hashable, peer: int, deliver: Callable[[Seeds], None], slices: Slices | None = None
    ) -> None:
        def arrive(packing: Packing, tensors: list[torch.Tensor]) -> None:
            deliver(self._seeds(outputs, packing.build(iter(tensors))))

        outputs = self._awaiting_gradients.pop(key)
        if outputs:
            self._receives.append((self._link(peer), slices, arrive))
        else:
            deliver(Seeds([], []))

    def hand_over(self, key: Hashable, next_key: Hashable, value: Any) -> Arrival:
        """Cross to another stage on this same rank."""
        skeleton, tensors = take_apart(value, self.name)
        needs = self._await_gradients(key, tensors)
        copies = [tensor.detach().clone() for tensor in tensors]
        return self._arrive(next_key, builder(skeleton, len(tensors)), copies, needs, _twins(tensors))

    def hand_back(self, key: Hashable, next_key: Hashable) -> Seeds:
        return self._seeds(self._awaiting_gradients.pop(key), self._gradients_of(next_key))

    def commit(self, together: bool = False) -> None:
        """Frames never wait for one another. Device tensors move last, in the order in which they were queued."""
        sends, receives, device = self._sends, self._receives, self._transport.device
        if not sends and not receives:
            return
        self._sends, self._receives, self.has_moved_data = [], [], True
        transfers, incoming = [], []
        for send in sends:
            send.link.outbox.settle()
        for link, description, tensors, _ in sends:
            for message in link.outbox.send(description, tensors, device):
                transfers.append(Transfer(True, link.peer, message))
        for send in sends:  # last, since a neighbour may be waiting for the frames
            if send.gets_a_reply:
                send.link.inbox.expect(1)
        if self._in_band is not None:
            self._in_band.exchange([link.peer for link, _, _ in receives], together)
        for link, _, _ in receives:
            packing, body = link.inbox.receive()
            tensors, buffers = packing.allocate(body, device)
            for buffer in buffers:
                transfers.append(Transfer(False, link.peer, buffer))
            incoming.append((packing, tensors, buffers))
        if transfers:
            self._transport.move(transfers, together)
        for (link, slices, deliver), (packing, tensors, buffers) in zip(receives, incoming):
            packing.unpack(tensors, buffers)
            if packing.description.whole_shape is not None:
                if slices is None:
                    raise BoundaryError(
                        f"rank {link.peer} sent a slice of a tensor, but {self.name} is not partitioned"
                    )
                tensors[0] = slices.join(tensors[0], packing.description.whole_shape)
            deliver(packing, tensors)
        # Free the sent frames before the next pass. Waiting right after the send could deadlock; waiting here cannot.
        for link, _, _ in receives:
            link.outbox.settle()

    def finish(self) -> None:
        """At the end of a schedule: let the last frames leave."""
        for link in self._links.values():
            link.outbox.settle()
        self.forget()

    def forget(self) -> None:
        for link in self._links.values():
            link.inbox.forget_expectations()
        self._arrivals.clear()
        self._awaiting_gradients.clear()
        self._sends, self._receives, self.has_moved_data = [], [], False

    def _link(self, peer: int) -> _Link:
        if peer not in self._links:
            carrier = self._in_band or self._transport
            self._links[peer] = _Link(
                peer,
                Outbox(functools.partial(carrier.send_frame, peer), self.name),
                Inbox(functools.partial(carrier.receive_frame, peer), f"rank {peer}"),
            )
        return self._links[peer]

    def _await_gradients(self, key: Hashable, tensors: Sequence[torch.Tensor]) -> list[bool]:
        if not torch.is_grad_enabled():
            return [False] * len(tensors)
        self._awaiting_gradients[key] = [tensor for tensor in tensors if tensor.requires_grad]
        return [tensor.requires_grad for tensor in tensors]

    def _arrive(
        self, key: Hashable, build: Builder, tensors: list[torch.Tensor], needs: Sequence[bool], twins: Sequence[int]
    ) -> Arrival:
        leaves = [tensor.requires_grad_() if need else tensor for tensor, need in zip(tensors, needs)]
        # Inference tensors have no version counter to watch.
        arrival = Arrival(build, leaves, () if torch.is_inference_mode_enabled() else twins)
        if torch.is_grad_enabled():
            self._arrivals[key] = arrival
        return arrival

    def _gradients_of(self, key: Hashable) -> tuple[torch.Tensor | None, ...]:
        gradients = [leaf.grad for leaf in self._arrivals.pop(key).differentiable]
        return tuple([grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in gradients])

    def _seeds(self, outputs: list[torch.Tensor], gradients: Any) -> Seeds:
        seeds, fit = Seeds([], []), len(gradients) == len(outputs)
        for output, gradient in zip(outputs, gradients):
            if gradient is not None:
                fit &= output.shape == gradient.shape
                seeds.outputs.append(output)
                seeds.gradients.append(gradient)
        if fit:
            return seeds
        raise BoundaryError(f"{self.name} got gradients that do not fit its outputs: the stages' schedules disagree")

    def _queue_send(
        self,
        peer: int,
        skeleton: Any,
        tensors: list[torch.Tensor],
        needs: Sequence[bool],
        twins: tuple[int, ...],
        slices: Slices | None,
    ) -> bool:
        """Returns whether the first tensor goes as a slice."""
        part = slices.cut(tensors[0]) if slices is not None and _leads_with_a_float(skeleton, tensors) else None
        whole_shape = None if part is None else tuple(tensors[0].shape)
        payload = tensors if part is None else [part, *tensors[1:]]
        is_on_host = self._transport.is_on_host
        specs = [
            TensorSpec(tensor.dtype, tuple(tensor.shape), memory_order(tensor), need, is_on_host(tensor))
            for tensor, need in zip(payload, needs)
        ]
        description = Description(skeleton, tuple(specs), twins, whole_shape)
        self._sends.append(_Send(self._link(peer), description, payload, gets_a_reply=True in needs))
        return part is not None
