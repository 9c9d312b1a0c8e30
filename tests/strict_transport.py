"""A stand-in for NCCL, between threads, that keeps its rules where gloo is lenient.

There are no tags. A send completes only once its receive is posted. The operations between two ranks on one
communicator match in the order in which each side posted them, whatever their direction, except inside a batch.
Sizes and dtypes must be equal. A deadlock is detected, not timed out.
"""

import collections
import threading

import torch


class Deadlock(AssertionError):
    pass


class Operation:
    def __init__(self, network, outgoing, tensor):
        self.network, self.outgoing, self.tensor, self.done = network, outgoing, tensor, False

    def wait(self):
        self.network.wait(self)


class Network:
    def __init__(self, world):
        self.world = world
        self.sent = collections.defaultdict(list)  # (sender, receiver, "frame" or "device") -> sizes in bytes
        self._queues = collections.defaultdict(collections.deque)  # (communicator, rank, peer) -> batches
        self._changed = threading.Condition()
        self._running, self._blocked, self._errors = world, [], []

    def post(self, communicator, rank, peer, batch):
        operations = [Operation(self, outgoing, tensor) for outgoing, tensor in batch]
        with self._changed:
            kind = "device" if communicator == "device" else "frame"
            self.sent[rank, peer, kind] += [op.tensor.numel() for op in operations if op.outgoing]
            mine, theirs = self._queues[communicator, rank, peer], self._queues[communicator, peer, rank]
            mine.append(list(operations))
            while mine and theirs and (self._match(mine[0], theirs[0]) or self._match(theirs[0], mine[0])):
                for queue in (mine, theirs):
                    if not queue[0]:
                        queue.popleft()
            self._changed.notify_all()
        return operations

    @staticmethod
    def _match(senders, receivers):
        send = next((op for op in senders if op.outgoing), None)
        receive = next((op for op in receivers if not op.outgoing), None)
        if send is None or receive is None:
            return False
        assert send.tensor.is_contiguous() and receive.tensor.is_contiguous()
        assert (send.tensor.shape, send.tensor.dtype) == (receive.tensor.shape, receive.tensor.dtype)
        receive.tensor.data.copy_(send.tensor)
        send.done = receive.done = True
        senders.remove(send)
        receivers.remove(receive)
        return True

    def wait(self, operation):
        with self._changed:
            self._blocked.append(operation)
            try:
                while not operation.done:
                    if self._errors or sum(not op.done for op in self._blocked) == self._running:
                        raise Deadlock("every rank is waiting")
                    self._changed.wait()
            finally:
                self._blocked.remove(operation)

    def run(self, work, on_host):
        """Run `work(rank, transport)` on every rank, and check that no operation is left over."""
        results = [None] * self.world

        def main(rank):
            try:
                results[rank] = work(rank, StrictTransport(self, rank, on_host))
            except BaseException as error:
                self._errors.append(error)
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

        threads = [threading.Thread(target=main, args=(rank,), daemon=True) for rank in range(self.world)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(120)
        if self._errors:
            raise self._errors[0]
        assert not self._running, "a rank is still running"
        assert not any(self._queues.values()), "an operation was never matched"
        return results


class StrictTransport:
    """`on_host(tensor)` says which tensors are to count as CPU tensors; the others stand for GPU tensors."""

    device = torch.device("cpu")

    def __init__(self, network, rank, on_host):
        self._network, self._rank, self.is_on_host = network, rank, on_host

    def send_frame(self, peer, frame):
        return self._network.post(self._rank < peer, self._rank, peer, [(True, frame)])[0]

    def receive_frame(self, peer, frame):
        return self._network.post(peer < self._rank, self._rank, peer, [(False, frame)])[0]

    def move(self, transfers, together):
        for group in [transfers] if together else [[transfer] for transfer in transfers]:
            operations = []
            for peer in {transfer.peer for transfer in group}:
                batch = [(transfer.outgoing, transfer.tensor) for transfer in group if transfer.peer == peer]
                operations += self._network.post("device", self._rank, peer, batch)
            for operation in operations:
                operation.wait()
