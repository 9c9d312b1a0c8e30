"""`torch.cuda` for the emulated device."""

import contextlib
import sys
from types import SimpleNamespace

import torch

from . import context, events, native_calls
from .events import report
from .generators import GENERATORS

NAME = "emulated CUDA device (a stand-in, not a GPU)"
_MEMORY = 80 << 30
_CUDA = 1  # c10::DeviceType
_new_storage, _resize_storage = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, stream_id=None, **_):
        number = native_calls.next_number() if stream_id is None else stream_id
        return super().__new__(cls, stream_id=number, device_index=native_calls.device(), device_type=_CUDA)

    @property
    def cuda_stream(self):
        return self.stream_id

    def wait_stream(self, other):
        self.wait_event(Stream.record_event(other))

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self, *_, **__):
        self._number = native_calls.next_number()

    def record(self, stream=None):
        report("record_event", self._number, (stream or current_stream()).stream_id)

    def wait(self, stream=None):
        report("wait_event", self._number, (stream or current_stream()).stream_id)

    def query(self):
        return report("query_event", self._number)

    def synchronize(self):
        report("synchronize_event", self._number)

    def elapsed_time(self, other):
        return 1.0


def current_stream(device=None):
    return Stream(stream_id=native_calls.stream())


@contextlib.contextmanager
def stream(chosen):
    before = native_calls.stream()
    native_calls.set_stream(before if chosen is None else chosen.stream_id)
    try:
        yield
    finally:
        native_calls.set_stream(before)


def _exchange_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    before = native_calls.device()
    if index is not None and index >= native_calls.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index is not None and index >= 0:
        native_calls.set_device(index)
    return before


def _is_available():
    """DeepSpeed's builders of C++ ops are told that there is no GPU, or they would look for nvcc."""
    return "op_builder" not in sys._getframe(1).f_globals.get("__name__", "")


def _typed_tensor(dtype, *data):
    make = torch.empty if all(isinstance(size, int) for size in data) else torch.tensor
    return make(*data, dtype=dtype, device="cuda")


def _storage(cls, *args, **kwargs):
    if torch.device(kwargs.get("device") or "cpu").type != "cuda":
        return _new_storage(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()


def _resize(storage, size):
    """A storage grows, but never shrinks."""
    if storage.device.type != "cuda":
        return _resize_storage(storage, size)
    torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).resize_(size)
    return storage


def _answering(answer):
    return lambda *args, **kwargs: answer


_ANSWERS = {
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), None),
    "empty_cache": None,
    **{f"{peak}memory_{kind}": 0 for peak in ("", "max_") for kind in ("allocated", "reserved", "cached")},
    "memory_stats": {},
    "mem_get_info": (_MEMORY, _MEMORY),
    "is_bf16_supported": True,
    "get_device_capability": (9, 0),
    "get_device_name": NAME,
    "get_device_properties": SimpleNamespace(
        name=NAME,
        total_memory=_MEMORY,
        major=9,
        minor=0,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    ),
}
_TYPES = {"Byte": "uint8", "Int": "int32", "Long": "int64", "Half": "half", "Float": "float", "Double": "double"}
# As on a GPU, each of these starts CUDA.
_STARTING = ("current_device", "set_device", "current_stream", "synchronize", "mem_get_info", "is_bf16_supported")
_STARTING += ("get_device_capability", "get_device_name", "get_device_properties")
_USED_BY_RANDOM = ("_lazy_call", "_lazy_init", "current_device", "device_count", "is_initialized")


class _TensorType(type):
    """Such as `torch.cuda.HalfTensor`, which code both calls and tests against."""

    def __call__(cls, *args, **kwargs):
        return _typed_tensor(cls.dtype, *args, **kwargs)

    def __instancecheck__(cls, value):
        return torch.is_tensor(value) and value.is_cuda and value.dtype is cls.dtype


def _histogram(values, *args, count=torch.histc, **kwargs):
    """CUDA's kernel takes integers, and the CPU's does not."""
    return count(values.double() if values.is_cuda else values, *args, **kwargs).to(values.dtype)


def install():
    vars(torch.cuda).update(
        {name: _answering(answer) for name, answer in _ANSWERS.items()},
        **{
            f"{name}Tensor": _TensorType(f"{name}Tensor", (), {"dtype": getattr(torch, dtype)})
            for name, dtype in _TYPES.items()
        },
        default_generators=GENERATORS,
        init=context.start,
        _lazy_init=context.start,
        is_initialized=context.is_started,
        _is_in_bad_fork=context.is_in_bad_fork,
        _initialized=True,
        _lazy_call=lambda function, **options: function(),
        is_available=_is_available,
        device_count=lambda: native_calls.device_count(),
        current_device=lambda: native_calls.device(),
        set_device=_exchange_device,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        is_current_stream_capturing=lambda: events.is_capturing,
        Stream=Stream,
        Event=Event,
        stream=stream,
        current_stream=current_stream,
        default_stream=lambda device=None: Stream(stream_id=0),
        set_stream=lambda chosen: native_calls.set_stream(chosen.stream_id),
        synchronize=lambda device=None: report("synchronize_device"),
    )
    vars(torch.cuda).update({name: context.starting(getattr(torch.cuda, name)) for name in _STARTING})
    vars(torch.cuda.random).update({name: getattr(torch.cuda, name) for name in _USED_BY_RANDOM})
    torch.histc = _histogram
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _answering(None)
    torch.cuda.nccl.version = _answering((0, 0, 0))  # no real release, so that no record can pass for a GPU's
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _storage, _resize
