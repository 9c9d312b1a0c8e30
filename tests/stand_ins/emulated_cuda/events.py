"""What each event on the device means for the timeline. The native library, torch_cuda.py and nccl.py report them."""

import atexit
import contextlib
import os
import threading
import traceback

from . import generators, native_calls
from .copies import PinnedCopies
from .places import place
from .timeline import DEVICE, PAGEABLE, PINNED, Finding, Span, Timeline

TIMELINE = Timeline()
_COPIES = PinnedCopies(TIMELINE)
_RECORDED = {}  # the clock of each event, by its number
_LOCK = threading.RLock()  # autograd has a thread for the device
# Their result, or its size, goes to the host.
_WAITING_KERNELS = {"_local_scalar_dense", "bincount", "equal", "masked_select", "nonzero"}
_WAITING_KERNELS |= {"_unique", "_unique2", "unique_consecutive", "unique_dim"}
is_capturing = False


def call(handler, *values):
    with _LOCK:
        while number := native_calls.take_freed_block():
            TIMELINE.free(number)
        return handler(*values)


@contextlib.contextmanager
def capturing():
    """As if a CUDA graph were being captured, during which the host must not wait. The work is still done at once."""
    global is_capturing
    is_capturing = True
    try:
        yield
    finally:
        is_capturing = False


def host_waits(clock, name):
    if is_capturing:
        TIMELINE.findings.races[Finding("capture", "the start of a graph's capture", f"{name} at {place()}")] += 1
    TIMELINE.host_waits(clock, f"{name} at {place()}")
    _COPIES.after_host_wait()


def _spans(fields):
    width = len(Span._fields)
    return [Span(*fields[start : start + width]) for start in range(0, len(fields), width)]


def results(name, stream, *fields):
    TIMELINE.run(stream, _spans(fields), f"{name} at {place()}")


def kernel(name, stream, *fields):
    results(name, stream, *fields)
    if name in _WAITING_KERNELS:
        host_waits(TIMELINE.clock(stream), name)


def copy(stream, non_blocking, *fields):
    to, source = _spans(fields)
    work = TIMELINE.run(stream, (source, to), f"copy_ at {place()}")
    if to.memory == source.memory == DEVICE:
        return
    if not non_blocking or to.memory == PAGEABLE:
        host_waits(TIMELINE.clock(stream), "copy to the device" if to.memory == DEVICE else "copy to the host")
    elif to.memory == PINNED:
        _COPIES.before_copy_to_host(work, to)
    elif source.memory == PINNED:
        _COPIES.before_copy_to_device(work, source)


def record_event(event, stream):
    _RECORDED[event] = dict(TIMELINE.clock(stream))


def wait_event(event, stream):
    TIMELINE.stream_waits(stream, _RECORDED.get(event, {}))


_HANDLERS = {
    "allocate": TIMELINE.allocate,
    "record_stream": TIMELINE.record_stream,
    "kernel": kernel,
    "results": results,
    "copy": copy,
    "copied": _COPIES.after_copy,
    "exchange_generators": generators.exchange_with_the_cpus,
    "record_event": record_event,
    "wait_event": wait_event,
    # A GPU may be as late as it likes: only what the host has waited for is done.
    "query_event": lambda event: TIMELINE.host_has_seen(_RECORDED.get(event, {})),
    "query_stream": lambda stream: TIMELINE.host_has_seen(TIMELINE.clock(stream)),
    "synchronize_event": lambda event: host_waits(_RECORDED.get(event, {}), "Event.synchronize"),
    "synchronize_stream": lambda stream: host_waits(TIMELINE.clock(stream), "Stream.synchronize"),
    "synchronize_device": lambda: host_waits(TIMELINE.everything(), "synchronize"),
}


def report(event, *values):
    return call(_HANDLERS[event], *values)


@native_calls.LISTENER
def _listen(event, name, values, count):
    try:
        names = [name.decode().rpartition("::")[2]] if name else []
        return int(report(event.decode(), *names, *(values[:count] if count else ())) or 0)
    except Exception:  # ctypes would go on without the event, and a race could be missed
        traceback.print_exc()
        os.abort()


def install():
    native_calls.start(_listen)
    atexit.register(native_calls.stop)
