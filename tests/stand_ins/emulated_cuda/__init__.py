"""A STAND-IN for GPUs: gives a CPU-only torch a "cuda" device and an "nccl" backend. See docs/emulator.md.

Arithmetic is the CPU's, and is done at once. What a GPU would add, the order of work on streams, is followed with
vector clocks, so a race is found whether or not it would strike. This module does not import torch.
"""

import ctypes
import functools
import os
import sys

from .build import library_path

GPUS_VARIABLE = "EMULATED_CUDA_GPUS"
EXCLUSIVE_VARIABLE = "EMULATED_CUDA_EXCLUSIVE"  # if set, ranks cannot share a device, whatever host they claim


@functools.lru_cache(maxsize=None)
def start():
    """Call it before torch is imported. Processes forked afterwards are emulated too."""
    from _ds_gradfix_boot.import_hook import when_imported

    if "torch" in sys.modules:
        raise RuntimeError("the emulator must start before torch is imported")
    library = ctypes.PyDLL(str(library_path()), ctypes.RTLD_GLOBAL)
    library.emulated_set_device_count(ctypes.c_int64(int(os.environ.get(GPUS_VARIABLE, "8"))))
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # there is no Triton
    os.environ["DS_ACCELERATOR"] = "cuda"
    when_imported("torch", _install)


def _install():
    import torch._dynamo  # noqa: F401  (first, since it would ask a cuda device for Triton's details)

    from . import events, functional_collectives, nccl, torch_cuda

    events.install()
    torch_cuda.install()
    nccl.install()
    functional_collectives.install()


def is_on():
    return bool(start.cache_info().currsize)


def take_findings():
    """What this process has done since the last call."""
    from . import events

    return events.call(events.TIMELINE.take_findings)
