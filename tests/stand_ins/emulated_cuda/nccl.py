"""An "nccl" backend: gloo carries the bytes, under NCCL's refusals, its matching of messages and its streams."""

import collections
import functools
import os
import threading
import zlib

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from . import EXCLUSIVE_VARIABLE, events, native_calls
from .events import TIMELINE
from .host_collectives import NAMES, carry_out, extent, on_host, tensors_in
from .places import place
from .timeline import DEVICE, Span

_communicators = {}  # by process group
_thread = threading.local()
_make_group, _batch_isend_irecv = c10d._new_process_group_helper, c10d.batch_isend_irecv


def _checksum(*facts):
    return zlib.crc32(repr(facts).encode())


class Work:
    """Waiting for it holds up the current stream, not the host."""

    def __init__(self, clock, keeps_alive=(), transfer=None):
        self._clock, self._keeps_alive, self._transfer = clock, keeps_alive, transfer

    def wait(self, timeout=None):
        if self._transfer is not None:
            self._transfer.wait(*[timeout] if timeout else ())
            self._transfer = None
        events.call(TIMELINE.stream_waits, native_calls.stream(), self._clock)
        return True

    def is_completed(self):
        return self._transfer is None


class Batch:
    def __init__(self, works):
        self._works = works

    def wait(self, timeout=None):
        for work in self._works:
            work.wait(timeout)
        return True

    def is_completed(self):
        return all(work.is_completed() for work in self._works)


def _refuse_what_nccl_refuses(tensor, must_be_contiguous):
    if not tensor.is_cuda:
        raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    if tensor.device.index != native_calls.device():
        raise RuntimeError(f"NCCL: a tensor on {tensor.device}, but this rank's device is {native_calls.device()}")
    if tensor.dtype == torch.int16:
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    if must_be_contiguous and not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")


def _span(tensor, writes):
    start = tensor.data_ptr()
    return Span(DEVICE, native_calls.block_of(tensor._cdata), start, start + extent(tensor), writes)


def _launch(stream, name, written, read):
    """Queue it on NCCL's stream, behind the current one. Returns the clock at its end."""
    for tensor in written + read:
        _refuse_what_nccl_refuses(tensor, must_be_contiguous=name not in ("allgather", "reduce_scatter"))
    spans = [_span(tensor, False) for tensor in read] + [_span(tensor, True) for tensor in written]
    for span in spans:
        TIMELINE.record_stream(span.block, stream)
    TIMELINE.stream_waits(stream, TIMELINE.clock(native_calls.stream()))
    TIMELINE.run(stream, spans, f"nccl {name} at {place()}")
    return dict(TIMELINE.clock(stream))


class Communicator:
    def __init__(self, gloo, device, has_cpu_backend):
        self._gloo, self._device, self.has_cpu_backend = gloo, device, has_cpu_backend
        self._stream = native_calls.next_number()
        self._pair_streams = collections.defaultdict(native_calls.next_number)
        self._turns = collections.Counter()

    def meet(self, *call, device=None):
        """Raises where NCCL would refuse the ranks' devices, or would hang or corrupt because their calls differ."""
        named = [each.index for each in (device, self._device) if each is not None and each.index is not None]
        host = None if os.environ.get(EXCLUSIVE_VARIABLE) else os.environ.get("NCCL_HOSTID")
        gpu = _checksum(host, named[0] if named else native_calls.device())
        everyone = torch.empty(self._gloo.size(), 2, dtype=torch.int64, device="cpu")
        self._gloo.allgather([list(everyone)], [torch.tensor([gpu, _checksum(*call)], device="cpu")]).wait()
        gpus, calls = map(set, everyone.t().tolist())
        if len(gpus) < self._gloo.size():
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected: two ranks on one device")
        if len(calls) > 1:
            raise RuntimeError(f"NCCL would hang or corrupt: the ranks' collectives differ, and this one's is {call}")

    def collective(self, name, *arguments):
        if name == "broadcast" and arguments[-1].rootRank == self._gloo.rank():
            written, read = [], tensors_in(arguments)
        else:
            written, read = tensors_in(arguments[0]), tensors_in(arguments[1:])
        clock = events.call(_launch, self._stream, name, written, read)
        # Of the others, only the root's tensors, or each pair's, have to agree.
        is_uniform = name not in ("gather", "scatter", "alltoall", "all_to_all_single")
        compared = written if name == "allgather" else written + read
        self.meet(name, [(tensor.numel(), tensor.dtype) for tensor in compared if is_uniform])
        carry_out(self._gloo, name, arguments)
        return Work(clock)

    def barrier(self, name, opts=None):
        clock = events.call(_launch, self._stream, name, [], [])
        self.meet(name, device=getattr(opts, "device", None))
        events.call(events.host_waits, clock, name)
        return Work(clock)

    def point_to_point(self, name, tensors, peer, tag):
        """Tags are ignored. A pair's single operations match strictly in turn; batches have another communicator."""
        is_batched, sends = getattr(_thread, "is_batching", False), name == "send"
        stream = self._stream if is_batched else self._pair_streams[peer]
        clock = events.call(_launch, stream, name, *(([], tensors) if sends else (tensors, [])))
        queue = (peer, name) if is_batched else peer
        self._turns[queue] += 1
        match = _checksum(is_batched, self._turns[queue], tensors[0].nbytes) >> 4
        data = [part.clone() if sends else part for part in on_host(tensors)]
        return Work(clock, (tensors, data), getattr(self._gloo, name)(data, peer, match))


def _new_group(size, rank, ranks, backend, *args, **kwargs):
    backend = "nccl" if backend == c10d.Backend.UNDEFINED else backend
    if "nccl" not in str(backend):
        return _make_group(size, rank, ranks, backend, *args, **kwargs)
    device = kwargs.get("device_id")
    kwargs.update(backend_options=None, device_id=None)
    has_cpu = "cpu:" in backend
    group, store = _make_group(size, rank, ranks, "cpu:gloo," * has_cpu + "cuda:gloo", *args, **kwargs)
    if store is not None:  # this rank is a member
        _communicators[group] = Communicator(group._get_backend(torch.device("cuda")), device, has_cpu)
        c10d._world.pg_map[group] = (backend, store)
        if device is not None:
            group.bound_device_id = device
            _communicators[group].meet("connect")
    return group, store


def _split_group(parent_pg=None, split_ranks=None, timeout=None, **_):
    """Of the default group alone, which is how device meshes use it."""
    return dist.new_subgroups_by_enumeration(split_ranks, timeout)[0]


def _take_over(name, handler):
    original = getattr(dist.ProcessGroup, name)

    def method(group, *args, **kwargs):
        communicator = _communicators.get(group)
        if communicator is None or (communicator.has_cpu_backend and any(each.is_cpu for each in tensors_in(args))):
            return original(group, *args, **kwargs)
        return handler(communicator, name, *args, **kwargs)

    setattr(dist.ProcessGroup, name, method)


@functools.wraps(_batch_isend_irecv)
def batch_isend_irecv(p2p_op_list):
    """Like NCCL, returns one handle for the whole batch."""
    _thread.is_batching = True
    try:
        works = _batch_isend_irecv(p2p_op_list)
    finally:
        _thread.is_batching = False
    return [Batch(works)] if (p2p_op_list[0].group or dist.group.WORLD) in _communicators else works


def install():
    c10d._new_process_group_helper = _new_group
    device_mesh.split_group = _split_group
    c10d._get_split_source = lambda group: None
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    c10d.batch_isend_irecv = dist.batch_isend_irecv = batch_isend_irecv
    for name in NAMES:
        _take_over(name, Communicator.collective)
    for name in ("send", "recv"):
        _take_over(name, Communicator.point_to_point)
    _take_over("barrier", Communicator.barrier)
